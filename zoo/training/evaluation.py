"""How good a model is on labelled rows, and how far two files of one model are apart."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Unpack

from torch import Tensor

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.progress import progress
from refzoo.ops.errors import require

from ..loading import LoadOptions, SharedLoadOptions, as_model
from ..model import AnyModel
from .base_task import AnyTask, Example
from .data_files import Data
from .decision_rows import GivenQuestion
from .figures import Differences, Figures
from .tasks import training_task


def evaluate(
    model: AnyModel | Source, data: Data, question: GivenQuestion | None = None, **load_options: Unpack[LoadOptions]
) -> Figures:
    """`accuracy` and more for decisions and classifiers, `wer` and `cer` for speech, `perplexity` for text."""
    job = training_task(as_model(model, **load_options), question=question)
    examples = job.read(data, "evaluate")
    seen = job.trained_on(examples)
    if seen:
        warnings.warn(f"the model was trained on {len(seen)} of these {len(examples)} {job.unit}", stacklevel=2)
    return Figures(task=job.model.task, **job.asked(), **job.measure(examples))


def drift(
    model: AnyModel | Source,
    other: AnyModel | Source,
    data: Data,
    question: GivenQuestion | None = None,
    *,
    revision: str | None = None,
    other_revision: str | None = None,
    base: Source | None = None,
    other_base: Source | None = None,
    **load_options: Unpack[SharedLoadOptions],
) -> Figures:
    """The largest change in a probability between two files of one model, and the answers that change.

    `revision` is that of `model` alone, and `other_revision` that of `other`: they may be two commits of one hub id.
    So it is with `base` and `other_base`, for adapters.
    """
    first = training_task(as_model(model, revision=revision, base=base, **load_options), question=question)
    second = training_task(as_model(other, revision=other_revision, base=other_base, **load_options), question=question)
    require(first.model.task == second.model.task, "the two models are of different kinds")
    require(first.labels == second.labels, "the two models have different labels, so they are not files of one model")
    examples = first.read(data, "run")
    other_examples = second.read(data, "run")
    same_tokens = [example.identity for example in examples] == [example.identity for example in other_examples]
    require(same_tokens, "the two models tokenize these rows differently, so they are not files of one model")
    before = map(first.probabilities, progress("Comparing", "rows", examples))
    after = map(second.probabilities, examples)
    return Figures(differences(first, examples, before, after))


def differences(
    job: AnyTask, examples: Sequence[Example], firsts: Iterable[Tensor], seconds: Iterable[Tensor]
) -> Differences:
    """An answer is a question's likeliest option, or the likeliest token at a scored place."""
    largest = 0.0
    changes = []
    for example, first, second in zip(examples, firsts, seconds, strict=True):
        require(first.shape == second.shape, "the two models have different vocabularies")
        largest = max(largest, float((first - second).abs().max()))
        answers = zip(first.argmax(-1).tolist(), second.argmax(-1).tolist(), strict=True)
        for index, (before, after) in enumerate(answers):
            if before != after:
                changes.append(job.change(example, index, before, after))
    return {
        "answers": sum(example.weight for example in examples),
        "largest_probability_change": largest,
        "changed_answers": len(changes),
        "changes": changes,
    }
