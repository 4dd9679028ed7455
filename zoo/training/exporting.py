"""Writes a trained model or its adapter, loads that again, and compares it with what was trained."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from refzoo.evaluation.evaluating import Comparison
from refzoo.loaders.adapter_saving import check_adapter_target, checked_base, save_adapter
from refzoo.loaders.checkpoint import BaseName
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.lora import TrainedAdapter
from refzoo.loaders.saving import FLOAT_KINDS, check_target, checked_shapes, save
from refzoo.loaders.wrappers import unwrapped_tree
from refzoo.loading import load
from refzoo.model import AnyModel
from refzoo.ops.errors import RefzooError, require
from refzoo.tasks.base_task import AnyTask, Example
from refzoo.tasks.registry import training_task

from .methods import detach_adapters
from .recipe import Recipe
from .rounding import Rounding
from .sharding import Passes, ShardedPasses, load_unread

# The export is checked on at most this many examples, and on about this many scored tokens.
PROBES = 16
PROBE_TOKENS = 1024
TOKENS_IN_A_PROBE = 128


class Target(NamedTuple):
    path: Path
    quant: str | None
    base: BaseName | None = None  # Where there is one, only an adapter is written.
    base_fingerprint: str | None = None

    @property
    def block_kind(self) -> str | None:
        return None if self.quant is None or self.quant in FLOAT_KINDS else self.quant


def checked_target(
    output: Source, quant: str | None, adapter_only: bool, source: AnyModel, trained: AnyModel, recipe: Recipe
) -> Target:
    """Refuses, before the first step, what could not be written after the last."""
    checked_shapes(trained.module)
    if not adapter_only:
        path, kind = check_target(output, quant, trained.config, trained.tokenizer, source.origin)
        return Target(path, kind)
    require(recipe.method == "lora", f"adapter_only needs the method lora, since {recipe.method} makes no adapter")
    base, fingerprint = checked_base(unwrapped_tree(source.module), source.origin, source.name, source.task)
    path, kind = check_adapter_target(output, quant, trained.config)
    return Target(path, kind, base, fingerprint)


def export(
    task: AnyTask,
    examples: Sequence[Example],
    target: Target,
    recipe: Recipe,
    roundings: Mapping[str, Rounding],
    passes: Passes,
) -> dict[str, object]:
    model = task.model
    # The shortest examples are compared, since each scored token keeps a probability for the whole vocabulary.
    shortest = sorted(examples, key=lambda example: example.loss_terms)[:PROBES]
    starts = accumulate((example.loss_terms for example in shortest), initial=0)
    probes = [example for example, start in zip(shortest, starts, strict=False) if start < PROBE_TOKENS]
    probes = [example.shortened(TOKENS_IN_A_PROBE) for example in probes]
    before = [passes.run(task.probabilities, example) for example in probes]

    metadata = model.metadata | {"name": target.path.resolve().name.removesuffix(".gguf")}
    factors = detach_adapters(model.module) if recipe.method == "lora" else {}
    base = target.base
    if base:
        adapter = TrainedAdapter(factors, recipe.rank, recipe.lora_alpha, recipe.dropout, base)
        save_adapter(
            model.module, model.tokenizer, metadata, target.path, target.quant, adapter, target.base_fingerprint
        )
    else:
        merges = {}
        for path, pair in factors.items():
            name = f"{path}.weight"
            merges[name] = partial(roundings[name].merged, pair) if name in roundings else pair.added_to
        try:
            save(model.module, model.tokenizer, metadata, target.path, target.quant or "f32", model.origin, merges)
        except RefzooError as error:
            advice = "The training is kept in its checkpoint: run again with the same output, and no step is repeated"
            raise RefzooError(f"{error}. {advice}") from None

    exported, passes = _reloaded(model, target, passes.is_sharded)
    reloaded = training_task(exported)
    comparison = Comparison(task)
    for example, probabilities in zip(probes, before, strict=True):
        comparison.add(example, probabilities, passes.run(reloaded.probabilities, example))
    return comparison.changed_answers()


def _reloaded(model: AnyModel, target: Target, is_sharded: bool) -> tuple[AnyModel, Passes]:
    if is_sharded:
        exported = load_unread(target.path, device=model.device, context=model.context)
        return exported, ShardedPasses(exported)
    base = target.base
    # An adapter's base may be an embedder's folder, of which the language model was trained.
    open_as = "text" if base and model.task == "text" else None
    reload = partial(
        load, target.path, dtype=model.dtype, packed=model.packed, context=model.context, task=open_as, base=base
    )
    try:
        return reload(model.devices), Passes()
    except RefzooError:  # A GPU that still holds the trained model may have no room. Any other fault comes again.
        return reload("cpu"), Passes()
