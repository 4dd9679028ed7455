"""The outputs of some modules for many inputs, each as if it had run alone."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from refzoo.loaders.edits import classes_in, foreign_code
from refzoo.loaders.progress import progress
from refzoo.loaders.weights import skeleton
from refzoo.models import ModelModule
from refzoo.ops import DeltaRule, Rope
from refzoo.ops.errors import RefzooError, require
from refzoo.ops.experts import ExpertList

from .axes import Axes, axes_of, language_heads
from .batching import TokenRow, in_batches
from .patterns import OWN_MODULES, Patterns, callable_modules, flattened, select
from .watching import hooked

Outputs = dict[str, Tensor]
RunRows = Callable[[Sequence[TokenRow], bool], Tensor]  # as `Model.run_rows`


@torch.no_grad()
def record(
    root: ModelModule, run_rows: RunRows, paths: Sequence[str], rows: Sequence[TokenRow], batch_size: int
) -> list[Outputs]:
    known = axes_of(root)
    axes = {path: known.get(root.get_submodule(path), Axes()) for path in paths}
    needs_output = any(root.get_submodule(path) in language_heads(root) for path in paths)
    # A module that the family does not have may mix the padding in, or hold its tokens on another axis.
    has_other_code = foreign_code(root, classes_in(skeleton(root.config)))
    can_pad = not has_other_code and not any(own.is_state for own in axes.values())
    kinds = [(row.kind, 0 if can_pad else len(row.ids)) for row in rows]
    results: list[Outputs] = [{} for _ in rows]

    def keep(batch: list[int], path: str, output: object) -> None:
        if not isinstance(output, Tensor):
            raise RefzooError(f"{path} gives a {type(output).__name__}; refzoo.capture can read that")
        require(path not in results[batch[0]], f"{path} runs twice in one pass; refzoo.capture records each call")
        longest = max(len(rows[index].ids) for index in batch)
        shared = output.expand(len(batch), *output.shape[1:])  # An encoder's table of offsets has one row for all.
        for index, values in zip(batch, shared, strict=True):
            length = len(rows[index].ids)
            for axis in axes[path].tokens if length < longest else ():
                values = values.narrow(axis - 1, 0, length)
            results[index][path] = values.to("cpu", memory_format=torch.contiguous_format, copy=True)

    with progress("Recording", "rows", total=len(rows)) as bar:
        for batch in in_batches(root, [row.size for row in rows], batch_size, kinds=kinds):
            with hooked(root, paths, partial(keep, batch)):
                run_rows([rows[index] for index in batch], needs_output)
            bar.update(len(batch))
    return results


def chosen_paths(root: nn.Module, patterns: tuple[Patterns, ...], without: Collection[nn.Module] = ()) -> list[str]:
    """A wide pattern leaves out tuples, and the single experts, which see only the tokens that chose them."""
    modules = callable_modules(root, every_path=True)
    lists = [module for module in modules.values() if isinstance(module, ExpertList)]
    single = {part for experts in lists for expert in experts for part in expert.modules()}
    unusable = single.union(without, (module for module in modules.values() if isinstance(module, Rope | DeltaRule)))
    usable = {path for path, module in modules.items() if module not in unusable}
    chosen: set[str] = set()
    for pattern in flattened(patterns):
        matches = usable.intersection(select(modules, pattern))
        require(matches, f"{pattern!r} matches no module with one tensor that this can use; use refzoo.capture")
        chosen |= matches
    once = callable_modules(root)
    repeated = {module for path, module in modules.items() if path not in once}
    for path in chosen:
        require(modules[path] not in repeated, f"{path} stands at several paths; {OWN_MODULES}")
    return [path for path in modules if path in chosen]
