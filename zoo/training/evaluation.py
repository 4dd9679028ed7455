"""How good a model is on labelled rows, and how far two files of one model are apart."""

import warnings
from collections.abc import Sequence
from typing import Unpack, cast

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.progress import progress
from refzoo.ops.errors import require

from ..arguments import require_number
from ..devices import Device
from ..loading import LoadOptions, SharedLoadOptions, as_model, parse_device
from ..model import AnyModel, Model
from .base_task import AnyTask, Example
from .data_files import Data
from .decision_rows import GivenQuestion
from .differences import Comparison
from .fields import Columns
from .figures import Figures
from .processes import gathered, is_launched, join_processes, own_share, require_one_device
from .tasks import training_task


def evaluate(
    model: AnyModel | Source,
    data: Data,
    question: GivenQuestion | None = None,
    *,
    columns: Columns | None = None,
    window: int | None = None,
    shared: bool = False,
    **load_options: Unpack[LoadOptions],
) -> Figures:
    """`accuracy` and more for decisions and classifiers, `wer` and `cer` for speech, `perplexity` for text.

    With `shared`, the processes of `accelerate launch` share the rows. Each must make this call, and gets the result.
    """
    if shared and is_launched():
        device = load_options.get("device", model.device if isinstance(model, Model) else "cpu")
        require_one_device(model, device, load_options.get("gpu_layers"))
        load_options["device"] = join_processes(parse_device(cast(Device, device)))
    job = training_task(as_model(model, **load_options), question=question, columns=columns, window=window)
    examples = job.read(data, "evaluate")
    warn_of_trained_rows(job, examples, "the model was trained on")
    if not shared:
        return Figures(task=job.model.task, **job.asked(), **job.measure(examples))
    own = own_share(examples)
    shares = gathered(job.judge(own) if own else [])
    in_order = [shares[index % len(shares)][index // len(shares)] for index in range(len(examples))]
    return Figures(task=job.model.task, **job.asked(), **job.summarise(in_order))


def warn_of_trained_rows(job: AnyTask, examples: Sequence[Example], start: str) -> None:
    seen = job.trained_on(examples)
    if seen:
        warnings.warn(f"{start} {len(seen)} of these {len(examples)} {job.unit}", stacklevel=3)


def drift(
    model: AnyModel | Source,
    other: AnyModel | Source,
    data: Data,
    question: GivenQuestion | None = None,
    *,
    threshold: float | None = None,
    columns: Columns | None = None,
    window: int | None = None,
    revision: str | None = None,
    other_revision: str | None = None,
    base: Source | None = None,
    other_base: Source | None = None,
    **load_options: Unpack[SharedLoadOptions],
) -> Figures:
    """How far `other` is from `model`: KL, top-1 agreement, for text the perplexity ratio, and the changed answers.

    With a `threshold`, it also lists each probability that reaches it in one of the two only.
    `revision` is that of `model` alone, and `other_revision` that of `other`: they may be two commits of one hub id.
    So it is with `base` and `other_base`, for adapters.
    """
    if threshold is not None:
        threshold = require_number("threshold", threshold, most=1)
    models = (
        as_model(model, revision=revision, base=base, **load_options),
        as_model(other, revision=other_revision, base=other_base, **load_options),
    )
    first, second = (training_task(each, question=question, columns=columns, window=window) for each in models)
    require(first.model.task == second.model.task, "the two models are of different kinds")
    require(first.labels == second.labels, "the two models have different labels, so they are not files of one model")
    rows = first.rows(data, "run").listed()  # A pipe or a generator gives them only once.
    examples = first.read(rows, "run")
    with warnings.catch_warnings(action="ignore"):  # The first reading has given them.
        other_examples = second.read(rows, "run")
    pairs = zip(examples, other_examples, strict=False)
    is_alike = len(examples) == len(other_examples) and all(one.identity == two.identity for one, two in pairs)
    require(is_alike, "the two models tokenize these rows differently, so they are not files of one model")
    comparison = Comparison(first, threshold)
    for example in progress("Comparing", "rows", examples):
        comparison.add(example, first.probabilities(example), second.probabilities(example))
    return Figures(comparison.figures())
