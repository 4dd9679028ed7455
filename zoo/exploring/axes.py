"""Which modules give one tensor for a pass, and which axes of it are the tokens and the heads."""

from typing import NamedTuple

from torch import nn

from refzoo.models import CausalLM, CohereAsr
from refzoo.models.parts import CausalStack
from refzoo.ops import Attention, GatedDeltaNet, Rope
from refzoo.ops.errors import require
from refzoo.ops.experts import ExpertList

from ..hooks import OWN_MODULES, Patterns, callable_modules, flattened, select


class Axes(NamedTuple):
    """They count the batch axis."""

    tokens: tuple[int, ...] = ()
    heads: int = 2  # where an output has four axes
    is_state: bool = False  # It is left after the last token, so padding would reach it.


def chosen_paths(root: nn.Module, patterns: tuple[Patterns, ...]) -> list[str]:
    """A wide pattern leaves out RoPE's tuple and the single experts, which see only the tokens that chose them."""
    modules = callable_modules(root, every_path=True)
    lists = [module for module in modules.values() if isinstance(module, ExpertList)]
    single = {part for experts in lists for expert in experts for part in expert.modules()}
    usable = {path for path, module in modules.items() if module not in single and not isinstance(module, Rope)}
    chosen: set[str] = set()
    for pattern in flattened(patterns):
        matches = usable.intersection(select(modules, pattern))
        require(matches, f"{pattern!r} matches no module with one tensor for an input; refzoo.capture can read those")
        chosen |= matches
    once = callable_modules(root)
    repeated = {module for path, module in modules.items() if path not in once}
    for path in chosen:
        require(modules[path] not in repeated, f"{path} stands at several paths; {OWN_MODULES}")
    return [path for path in modules if path in chosen]


def axes_of(root: nn.Module) -> dict[nn.Module, Axes]:
    """For the modules that read a decoder's tokens. An encoder's and a head's have no such axis."""
    axes: dict[nn.Module, Axes] = {}
    stacks = [module for module in root.modules() if isinstance(module, CausalStack)]
    for part in (part for stack in stacks for part in stack.modules()):
        axes.setdefault(part, Axes(tokens=(1,)))
        if isinstance(part, Attention):
            axes[part.probs] = Axes(tokens=(2, 3), heads=1)
        if isinstance(part, GatedDeltaNet):
            axes[part.state] = Axes(heads=1, is_state=True)
    return axes | dict.fromkeys(language_heads(root), Axes(tokens=(1,)))


def language_heads(root: nn.Module) -> list[nn.Module]:
    """The layer that gives a logit for each token of the vocabulary, if the model has one."""
    if isinstance(root, CausalLM):
        return [root.lm_head]
    return [root.proj_out] if isinstance(root, CohereAsr) else []
