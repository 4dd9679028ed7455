"""The modules that give one tensor for a pass."""

from collections.abc import Collection

from torch import nn

from refzoo.ops import DeltaRule, Rope
from refzoo.ops.errors import require
from refzoo.ops.experts import ExpertList

from ..hooks import OWN_MODULES, Patterns, callable_modules, flattened, select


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
        require(
            matches, f"{pattern!r} matches no module with one tensor that this can use; refzoo.capture can read those"
        )
        chosen |= matches
    once = callable_modules(root)
    repeated = {module for path, module in modules.items() if path not in once}
    for path in chosen:
        require(modules[path] not in repeated, f"{path} stands at several paths; {OWN_MODULES}")
    return [path for path in modules if path in chosen]
