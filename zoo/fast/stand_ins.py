"""A view of a model in which faster modules stand in for some of its own. The model itself stays as it is."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from types import FunctionType

import torch
from torch import nn

from refzoo.loaders.wrappers import twin, with_children
from refzoo.models.parts import CausalStack

from .snapshot import namespaces_of

# Each kind of block, dtype and shape counts, over all models in the process. Dynamo's own limit is 8.
MOST_COMPILATIONS = 256


def view_with(module: nn.Module, stand_ins: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Only the modules above a stand-in are copied, and they share all else with their originals."""
    if module in stand_ins:
        return stand_ins[module]
    return with_children(module, partial(view_with, stand_ins=stand_ins))


def with_compiled_blocks(root: nn.Module) -> nn.Module:
    """A block is an argument of the one compiled function, so all blocks of a kind share its code."""
    entries = [entry for space in namespaces_of(map(type, root.modules())) for entry in space.items()]
    # Dynamo itself replaces `nn.Module.__init__` when it first runs.
    code = frozenset((name, value) for name, value in entries if isinstance(value, FunctionType) and name[:2] != "__")
    compiled = torch._dynamo.config.patch(recompile_limit=MOST_COMPILATIONS)(_compiled_for(code))
    blocks = [block for stack in root.modules() if isinstance(stack, CausalStack) for block in stack.layers]
    return view_with(root, {block: twin(block, forward=partial(compiled, block)) for block in blocks})


@cache
def _compiled_for(code: frozenset[tuple[str, FunctionType]]) -> Callable[..., object]:
    """Dynamo overlooks a method that is replaced on its class, so each version of the code gets its own `_run`."""
    run = FunctionType(_run.__code__.replace(), globals())
    return torch.compile(run, fullgraph=True)  # With `fullgraph`, what cannot be compiled is an error.


def _run(block: nn.Module, *arguments: object, **keywords: object) -> object:
    return block(*arguments, **keywords)
