"""Writes a trained model or its adapter, loads that again, and compares it with what was trained."""

import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from refzoo.loaders.adapter import TrainedAdapter
from refzoo.loaders.adapter_saving import check_adapter_target, save_adapter
from refzoo.loaders.checkpoint import BaseName
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.saving import check_target, save
from refzoo.ops.errors import RefzooError, require

from ..loading import chosen_context, load
from ..model import AnyModel
from ..pooled import FromLanguageModel
from ..text.language import LanguageModel
from .base_task import AnyTask, Example
from .differences import differences
from .end_tokens import warn_of_unlearnt_ends
from .figures import Differences
from .methods import detach_adapters
from .recipe import Recipe
from .tasks import training_task
from .token_task import TokenExample

# The export is checked on at most this many rows, and on about this many scored tokens.
PROBES = 16
PROBE_TOKENS = 1024
ROUNDING = 1e-3  # of a probability. A float32 adapter that is further off has been put on other weights.


class Target(NamedTuple):
    path: Path
    quant: str | None
    adapter_only: bool


def checked_target(
    output: Source, quant: str | None, adapter_only: bool, source: AnyModel, trained: AnyModel, recipe: Recipe
) -> Target:
    """Refuses, before the first step, what could not be written after the last."""
    if not adapter_only:
        return Target(check_target(output, quant, trained.config, trained.tokenizer)[0], quant, False)
    require(recipe.method == "lora", f"adapter_only needs the method lora, since {recipe.method} makes no adapter")
    require(source.source, "an adapter names its base, and this model was made in memory; save it and load that")
    is_plain_base = source.adapter is None and not isinstance(source, FromLanguageModel)
    kind = "an adapter itself" if source.adapter else f"for the task {source.task}"
    require(is_plain_base, f"{source.name} is {kind}, and cannot be an adapter's base; leave out adapter_only")
    return Target(check_adapter_target(output, quant, trained.config)[0], quant, True)


def export(job: AnyTask, examples: Sequence[Example], target: Target, recipe: Recipe) -> Differences:
    model = job.model
    probes = _probes(examples)
    before = [job.probabilities(example) for example in probes]
    if isinstance(model, LanguageModel) and recipe.method == "lora":
        warn_of_unlearnt_ends(model, cast(list[TokenExample], probes), before)

    metadata = model.metadata | {"name": target.path.resolve().name.removesuffix(".gguf")}
    factors = detach_adapters(model.module)
    if target.adapter_only:
        base = BaseName(model.source, model.revision)
        adapter = TrainedAdapter(factors, recipe.rank, recipe.lora_alpha, recipe.dropout, base)
        save_adapter(model.module, model.tokenizer, metadata, target.path, target.quant, adapter)
    else:
        additions = {f"{path}.weight": pair.addition for path, pair in factors.items()}
        save(model.module, model.tokenizer, metadata, target.path, target.quant, additions, model.other_keys)

    # An adapter's base may be an embedder's folder, of which the language model was trained.
    task = model.task if target.adapter_only and isinstance(model, LanguageModel) else None
    context = chosen_context(model.config)
    reload = partial(load, target.path, packed=model.packed, context=context, task=task)
    try:
        exported: AnyModel = reload(model.devices)
    except RefzooError:  # A GPU that still holds the trained model may have no room. Any other fault comes again.
        exported = reload("cpu")
    after = map(training_task(exported).probabilities, probes)
    found = differences(job, probes, zip(before, after, strict=True))
    if target.adapter_only and target.quant is None and found["largest_probability_change"] > ROUNDING:
        cause = f"on {model.source}, the adapter does not give the trained model's answers"
        warnings.warn(f"{cause}: the model was changed after it was loaded. Save it, and give base=", stacklevel=3)
    return found


def _probes(examples: Sequence[Example]) -> list[Example]:
    """The shortest examples, since each scored token keeps a probability for the whole vocabulary."""
    probes = []
    tokens = 0
    for example in sorted(examples, key=lambda example: example.weight)[:PROBES]:
        if tokens < PROBE_TOKENS:
            probes.append(example)
            tokens += example.weight
    return probes
