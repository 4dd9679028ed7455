"""Reading and replacing the outputs of modules, from outside them."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from typing import cast

import torch
from torch import Tensor, nn

from refzoo.ops import Attention
from refzoo.ops.errors import RefzooError, require
from refzoo.ops.experts import TopK
from refzoo.ops.watching import ThreadHook
from refzoo.patterns import OWN_MODULES, Patterns, callable_modules, select
from refzoo.watching import KEEPS_GRAPH, hooked, running, with_gradient

from .sites import Site, Sites

Change = Callable[[Tensor], Tensor] | Callable[[Tensor, Site], Tensor] | Tensor


def _matches(root: nn.Module, *patterns: Patterns) -> tuple[set[str], list[list[str]]]:
    """The paths that match, and all the paths of each such module. A hook cannot tell which of them a call came by."""
    modules = callable_modules(root, every_path=True)
    chosen = set(select(modules, *patterns))
    places: dict[nn.Module, list[str]] = defaultdict(list)
    for path, module in modules.items():
        places[module].append(path)
    return chosen, [paths for paths in places.values() if chosen.intersection(paths)]


@contextmanager
def capture(module: nn.Module, *patterns: Patterns, keep_graph: bool = False) -> Iterator[dict[str, list[Tensor]]]:
    """Records the matching modules' outputs: `seen[path]` has a detached copy for each call in this thread.

    An output that is a tuple, as RoPE's is, stays one. A module at several paths has all its calls under the first.
    With `keep_graph`, it has the outputs themselves, and each gets a `grad` in a backward pass.
    """
    chosen, matches = _matches(module, *patterns)
    seen: dict[str, list[Tensor]] = {paths[0]: [] for paths in matches}
    for paths in (paths for paths in matches if len(paths) > 1):
        cause = f"{' and '.join(paths)} are one module, whose calls are all recorded under the first; {OWN_MODULES}"
        require(paths[0] in chosen, cause)
        warnings.warn(cause, stacklevel=3)

    def record(path: str, output: object) -> None:
        seen[path].append(cast(Tensor, _copy(output)))

    def record_in_graph(path: str, output: object) -> object:
        advice = "call model.logits or the module itself, outside torch.no_grad"
        require(torch.is_grad_enabled(), f"keep_graph needs gradients, and this call has none; {advice}")
        seen[path].append(cast(Tensor, with_gradient(output)))
        return seen[path][-1]

    token = KEEPS_GRAPH.set(keep_graph or KEEPS_GRAPH.get())
    try:
        with hooked(module, seen, record_in_graph if keep_graph else record):
            yield seen
    finally:
        KEEPS_GRAPH.reset(token)


@contextmanager
def counting_heads(modules: Iterable[nn.Module]) -> Iterator[dict[nn.Module, int]]:
    """The number of heads of each `Attention` among the modules, once it has run. Its output has them joined."""
    heads: dict[nn.Module, int] = {}

    def count(attention: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        heads[attention] = arguments[0].shape[2]

    with ExitStack() as stack:
        for module in modules:
            if isinstance(module, Attention):
                stack.enter_context(module.register_forward_pre_hook(ThreadHook(count)))
        yield heads


def _copy(output: object) -> object:
    if isinstance(output, Tensor):
        with torch.inference_mode(False):  # Otherwise the copy could not be changed or used with autograd.
            return output.detach().clone()
    if isinstance(output, tuple):
        copies = tuple(map(_copy, output))
        return output._make(copies) if hasattr(output, "_make") else copies  # A named tuple stays one.
    return output


@contextmanager
def patch(module: nn.Module, changes: Mapping[str, Change]) -> Iterator[None]:
    """Replaces the matching modules' outputs, by a function of the output or by a tensor that broadcasts to it.

    A function that needs two arguments also gets a `Site`, with the module's path and the tokens' positions.
    `capture` sees the new output, whichever of the two blocks is the outer one. A patch holds in every thread.
    """
    require(isinstance(changes, Mapping), "give a dict from patterns to functions or tensors")
    with ExitStack() as stack:
        callable_modules(module)  # This refuses what is no module.
        sites = Sites(module) if any(map(_needs_a_site, changes.values())) else None
        if sites:
            stack.enter_context(sites.following())
        for pattern, change in changes.items():
            chosen, matches = _matches(module, pattern)
            for paths in matches:
                cause = f"{' and '.join(paths)} are one module, so the patch for {pattern!r} would change all of them"
                require(chosen.issuperset(paths), f"{cause}; {OWN_MODULES}")
                hook = _changing(change, sites if _needs_a_site(change) else None, paths[0])
                stack.enter_context(module.get_submodule(paths[0]).register_forward_hook(hook, prepend=True))
        yield


def _needs_a_site(change: Change) -> bool:
    try:
        signature = inspect.signature(change)  # type: ignore[arg-type]
    except (TypeError, ValueError):  # It is a tensor, or one of PyTorch's own functions.
        return False
    for count in (2, 1) if "site" in signature.parameters else (1, 2):
        with suppress(TypeError):
            signature.bind(*range(count))
            return count == 2
    raise RefzooError(f"a patch's function takes (output) or (output, site), not {signature}")


def _changing(change: Change, sites: Sites | None, path: str) -> Callable[..., Tensor]:
    """A closure, which a copy of the module shares. A `partial` would be copied with all that it holds."""

    def hook(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        arguments = (output, sites.at(path, output)) if sites else (output,)
        # A model that the function calls has prompts and tokens of its own, after which the outer call goes on.
        with running(None):
            new = copy_context().run(change, *arguments) if callable(change) else change
        new = _fitted(new, output, path)
        if isinstance(module, TopK):
            count = inputs[0].shape[-1]
            require(((new >= 0) & (new < count)).all(), f"the patch for {path} must choose experts 0 to {count - 1}")
        return new

    return hook


def _fitted(new: Tensor, output: Tensor, path: str) -> Tensor:
    if not isinstance(output, Tensor):
        return new  # A tuple has no one shape to check.
    require(isinstance(new, Tensor), f"the patch for {path} must give a tensor, not {type(new).__name__}")
    try:
        return new.to(output).expand_as(output).contiguous()
    except RuntimeError:
        raise RefzooError(f"the patch for {path} is {list(new.shape)}, not {list(output.shape)}") from None
