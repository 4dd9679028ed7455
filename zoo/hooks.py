"""Reading and replacing the outputs of modules, from outside them."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from refzoo.ops.errors import RefzooError, require

Patterns = str | Iterable[str]


def select(paths: Iterable[str], *patterns: Patterns) -> list[str]:
    """The paths that match. `*` stays within one part of a path; `**`, or a `*` at the start, spans several."""
    paths, chosen = list(paths), set()
    flat = [
        pattern
        for group in patterns
        for pattern in (group if isinstance(group, Iterable) and not isinstance(group, str) else [group])
    ]
    require(
        flat and all(isinstance(pattern, str) for pattern in flat),
        "give at least one pattern, such as 'model.layers.*.mlp'",
    )
    for pattern in flat:
        spans = (
            re.escape(part).replace(r"\*", "[^.]*").replace(r"\?", "[^.]") for part in re.split(r"^\*+|\*\*+", pattern)
        )
        matches = list(filter(re.compile(".*".join(spans)).fullmatch, paths))
        if not matches:
            close = difflib.get_close_matches(pattern, paths, 3, 0.4)
            raise RefzooError(
                f"the pattern {pattern!r} matches nothing" + f"; close to it: {', '.join(close)}" * bool(close)
            )
        chosen.update(matches)
    return [path for path in paths if path in chosen]


def callable_modules(root: nn.Module) -> dict[str, nn.Module]:
    require(isinstance(root, nn.Module), f"expected a torch module, such as model.module, not {type(root).__name__}")
    return {path: module for path, module in root.named_modules() if path and not isinstance(module, nn.ModuleList)}


@contextmanager
def hooked(
    root: nn.Module, paths: Iterable[str], hook: Callable[[str, Any], Any], first: bool = False
) -> Iterator[None]:
    """Calls `hook(path, output)` after each of the modules. A result other than None replaces the output."""

    def forward_hook(path: str, module: nn.Module, inputs: Any, output: Any) -> Any:
        return hook(path, output)

    with ExitStack() as stack:
        for path in paths:
            stack.enter_context(
                root.get_submodule(path).register_forward_hook(partial(forward_hook, path), prepend=first)
            )
        yield


@contextmanager
def overriding(module: nn.Module, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replaces a method of this one module. Its hooks still fire."""
    previous = vars(module).get(method)
    setattr(module, method, replacement)
    try:
        yield
    finally:
        setattr(module, method, previous) if previous else delattr(module, method)


@contextmanager
def capture(module: nn.Module, *patterns: Patterns) -> Iterator[dict[str, list[Any]]]:
    """Records the matching modules' outputs: `seen[path]` has a detached copy for each call."""
    seen: dict[str, list[Any]] = {path: [] for path in select(callable_modules(module), *patterns)}
    with hooked(module, seen, lambda path, output: seen[path].append(_copy(output))):
        yield seen


def _copy(output: Any) -> Any:
    if isinstance(output, Tensor):
        with torch.inference_mode(False):  # so that the copy is an ordinary tensor
            return output.detach().clone()
    return getattr(output, "_make", tuple)(map(_copy, output)) if isinstance(output, tuple) else output


@contextmanager
def patch(module: nn.Module, changes: Mapping[str, Callable[[Any], Any] | Tensor]) -> Iterator[None]:
    """Replaces the matching modules' outputs, by a function of the output or by a tensor that broadcasts to it.

    `capture` sees the new output, whichever of the two blocks is the outer one.
    """
    require(isinstance(changes, Mapping), "give a dict from patterns to functions or tensors")

    def replace(change: Callable[[Any], Any] | Tensor, path: str, output: Any) -> Any:
        new = change(output) if callable(change) else change
        if isinstance(output, Tensor):
            require(isinstance(new, Tensor), f"the patch for {path} must give a tensor, not {type(new).__name__}")
            try:
                return new.to(output).expand_as(output).contiguous()
            except RuntimeError:
                raise RefzooError(f"the patch for {path} is {list(new.shape)}, not {list(output.shape)}") from None
        return new

    with ExitStack() as stack:
        for pattern, change in changes.items():
            stack.enter_context(
                hooked(module, select(callable_modules(module), pattern), partial(replace, change), first=True)
            )
        yield


def explain_non_finite(module: nn.Module, run: Callable[[], object]) -> str:
    """Runs the model again, to name the first module whose output is not finite."""
    first: list[str] = []

    def check(path: str, output: Any) -> None:
        if not first and isinstance(output, Tensor) and not output.isfinite().all():
            first.append(path)

    paths = [path for path in callable_modules(module) if not path.endswith(".probs")]  # these would change the path
    with hooked(module, paths, check), torch.no_grad(), suppress(RefzooError):
        run()
    overflow = next(module.parameters()).dtype == torch.float16
    advice = "float16 overflows easily: use bfloat16 or float32" if overflow else "check that module's weights"
    return "the logits are not finite" + (f", first in {first[0]}; {advice}" if first else "")
