"""Reading and replacing the outputs of modules, from outside them."""

import difflib
import inspect
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, Protocol, TypeVar, cast, runtime_checkable

import torch
from torch import Tensor, nn

from refzoo.ops import Attention
from refzoo.ops.errors import RefzooError, require

from .sites import Site, Sites, running

Patterns = str | Iterable[str]
Change = Callable[[Tensor], Tensor] | Callable[[Tensor, Site], Tensor] | Tensor
Output = TypeVar("Output")
KEEPS_GRAPH: ContextVar[bool] = ContextVar("keeps_graph", default=False)  # `logits` then allows gradients.
OWN_MODULES = "to tell the places apart, put a copy.deepcopy of it at each"


def select(paths: Iterable[str], *patterns: Patterns) -> list[str]:
    """The paths that match. `*` stays within one part of a path; `**`, or a `*` at the start, spans several."""
    paths = list(paths)
    chosen: set[str] = set()
    for pattern in flattened(patterns):
        matches = list(filter(_as_regex(pattern).fullmatch, paths))
        if not matches:
            close = difflib.get_close_matches(pattern, paths, n=3, cutoff=0.4)
            hint = f"; close to it: {', '.join(close)}" if close else ""
            raise RefzooError(f"the pattern {pattern!r} matches nothing{hint}")
        chosen.update(matches)
    return [path for path in paths if path in chosen]


def flattened(patterns: Iterable[Patterns]) -> list[str]:
    flat: list[str] = []
    for given in patterns:
        if isinstance(given, str) or not isinstance(given, Iterable):
            flat.append(given)
        else:
            flat.extend(given)
    are_texts = all(isinstance(pattern, str) for pattern in flat)
    require(flat and are_texts, "give at least one pattern, such as 'model.layers.*.mlp'")
    return flat


def _as_regex(pattern: str) -> re.Pattern[str]:
    between_spans = re.split(r"^\*+|\*\*+", pattern)
    pieces = [re.escape(piece).replace(r"\*", "[^.]*").replace(r"\?", "[^.]") for piece in between_spans]
    return re.compile(".*".join(pieces))


def callable_modules(root: nn.Module, every_path: bool = False) -> dict[str, nn.Module]:
    """By path. A module that stands at several paths is listed at its first, unless `every_path` is set."""
    require(isinstance(root, nn.Module), f"expected a torch module, such as model.module, not {type(root).__name__}")
    parts = root.named_modules(remove_duplicate=not every_path)
    return {path: module for path, module in parts if path and type(module) is not nn.ModuleList}


class _Match(NamedTuple):
    """A module that a pattern names. A hook belongs to the module, so it cannot tell which path a call came by."""

    paths: list[str]  # all at which it stands
    matched: list[str]

    def __str__(self) -> str:
        return f"{' and '.join(self.paths)} are one module"


def _matches(root: nn.Module, *patterns: Patterns) -> list[_Match]:
    modules = callable_modules(root, every_path=True)
    chosen = set(select(modules, *patterns))
    places: dict[nn.Module, list[str]] = defaultdict(list)
    for path, module in modules.items():
        places[module].append(path)
    matches = [_Match(paths, [path for path in paths if path in chosen]) for paths in places.values()]
    return [match for match in matches if match.matched]


@contextmanager
def hooked(
    root: nn.Module, paths: Iterable[str], hook: Callable[[str, Output], object], first: bool = False
) -> Iterator[None]:
    """Calls `hook(path, output)` after each of the modules. A result other than None replaces the output."""

    def forward_hook(path: str, module: nn.Module, inputs: object, output: Output) -> object:
        return hook(path, output)

    with ExitStack() as stack:
        for path in paths:
            module = root.get_submodule(path)
            stack.enter_context(module.register_forward_hook(partial(forward_hook, path), prepend=first))
        yield


@contextmanager
def overriding(module: nn.Module, method: str, replacement: Callable[..., object]) -> Iterator[None]:
    """Replaces a method of this one module. Its hooks still fire."""
    previous = vars(module).get(method)
    setattr(module, method, replacement)
    try:
        yield
    finally:
        if previous:
            setattr(module, method, previous)
        else:
            delattr(module, method)


@contextmanager
def capture(module: nn.Module, *patterns: Patterns, keep_graph: bool = False) -> Iterator[dict[str, list[Tensor]]]:
    """Records the matching modules' outputs: `seen[path]` has a detached copy for each call.

    An output that is a tuple, as RoPE's is, stays one. A module at several paths has all its calls under the first.
    With `keep_graph`, it has the outputs themselves, and each gets a `grad` in a backward pass.
    """
    matches = _matches(module, *patterns)
    for match in matches:
        first = match.paths[0]
        require(first in match.matched, f"{match}, whose calls are all recorded under {first}; {OWN_MODULES}")
    shared = [match for match in matches if len(match.paths) > 1]
    if shared:
        cause = f"{shared[0]}, so the calls at all of them are recorded under the first"
        warnings.warn(f"{cause}; {OWN_MODULES}", stacklevel=3)
    seen: dict[str, list[Tensor]] = {match.paths[0]: [] for match in matches}

    def record(path: str, output: object) -> None:
        seen[path].append(cast(Tensor, _copy(output)))

    def record_in_graph(path: str, output: object) -> object:
        advice = "call model.logits or the module itself, outside torch.no_grad"
        require(torch.is_grad_enabled(), f"keep_graph needs gradients, and this call has none; {advice}")
        seen[path].append(cast(Tensor, _with_gradient(output)))
        return seen[path][-1]

    token = KEEPS_GRAPH.set(keep_graph or KEEPS_GRAPH.get())
    try:
        with hooked(module, seen, record_in_graph if keep_graph else record):
            yield seen
    finally:
        KEEPS_GRAPH.reset(token)


def _with_gradient(output: object) -> object:
    """Where all the weights before a module are frozen or packed, the graph starts at its output."""
    if not isinstance(output, Tensor) or not output.is_floating_point():
        return output
    # An identity gives its very input, and a view keeps apart the gradients of what else reads that.
    tracked = output.view_as(output) if output.requires_grad else output.detach().requires_grad_()
    tracked.retain_grad()
    return tracked


@runtime_checkable
class _HasFields(Protocol):
    """Named tuples have no base class of their own."""

    def _make(self, values: Iterable[object], /) -> object: ...


def _copy(output: object) -> object:
    if isinstance(output, Tensor):
        with torch.inference_mode(False):  # Otherwise the copy could not be changed or used with autograd.
            return output.detach().clone()
    if isinstance(output, tuple):
        copies = tuple(map(_copy, output))
        return output._make(copies) if isinstance(output, _HasFields) else copies
    return output


@contextmanager
def patch(module: nn.Module, changes: Mapping[str, Change]) -> Iterator[None]:
    """Replaces the matching modules' outputs, by a function of the output or by a tensor that broadcasts to it.

    A function that needs two arguments also gets a `Site`, with the module's path and the tokens' positions.
    `capture` sees the new output, whichever of the two blocks is the outer one.
    """
    require(isinstance(changes, Mapping), "give a dict from patterns to functions or tensors")
    with ExitStack() as stack:
        sites = None
        if any(map(_needs_a_site, changes.values())):
            callable_modules(module)  # This refuses what is no module.
            sites = Sites(module)
            stack.enter_context(sites.following())
        for pattern, change in changes.items():
            matches = _matches(module, pattern)
            for match in matches:
                cause = f"{match}, so the patch for {pattern!r} would change it at all of them"
                require(match.matched == match.paths, f"{cause}; {OWN_MODULES}")
            paths = [match.paths[0] for match in matches]
            stack.enter_context(
                hooked(module, paths, partial(_changed, change, sites if _needs_a_site(change) else None), first=True)
            )
        yield


def _needs_a_site(change: Change) -> bool:
    try:
        parameters = inspect.signature(change).parameters.values()  # type: ignore[arg-type]
    except (TypeError, ValueError):  # It is a tensor, or one of PyTorch's own functions.
        return False
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    wanted = [one for one in parameters if one.kind in positional and (one.default is one.empty or _is_site(one))]
    return len(wanted) == 2


def _is_site(parameter: inspect.Parameter) -> bool:
    return parameter.name == "site" and parameter.default is None


def _changed(change: Change, sites: Sites | None, path: str, output: Tensor) -> Tensor:
    with ExitStack() as stack:
        stack.enter_context(running(None))  # A model that the function calls has prompts of its own.
        arguments = (output, stack.enter_context(sites.at(path, output))) if sites else (output,)
        new = change(*arguments) if callable(change) else change
    if not isinstance(output, Tensor):
        return new  # A tuple has no one shape to check.
    require(isinstance(new, Tensor), f"the patch for {path} must give a tensor, not {type(new).__name__}")
    try:
        return new.to(output).expand_as(output).contiguous()
    except RuntimeError:
        raise RefzooError(f"the patch for {path} is {list(new.shape)}, not {list(output.shape)}") from None


def explain_non_finite(module: nn.Module, run: Callable[[], object]) -> str:
    """Runs the model again, to name the first module whose output is not finite."""
    culprit: str | None = None

    def check(path: str, output: object) -> None:
        nonlocal culprit
        if culprit is None and isinstance(output, Tensor) and not output.isfinite().all():
            culprit = path

    # Watching an attention's probabilities would make it compute in another way than the run that failed.
    unwatched = {part.probs for part in module.modules() if isinstance(part, Attention)}
    paths = [path for path, part in callable_modules(module).items() if part not in unwatched]
    with hooked(module, paths, check), torch.no_grad(), suppress(RefzooError):
        run()
    if culprit is None:
        return "the logits are not finite"
    is_half = next(module.parameters()).dtype == torch.float16
    advice = "float16 overflows easily: use bfloat16 or float32" if is_half else "check that module's weights"
    return f"the logits are not finite, first in {culprit}; {advice}"
