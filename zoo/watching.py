"""Hooks on a running model, and what a wrapper tells them of its rows."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import NamedTuple, TypeVar, cast
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from refzoo.models.parts import blocks_of
from refzoo.ops import Attention, Experts
from refzoo.ops.errors import RefzooError
from refzoo.ops.watching import ThreadHook, all_are_watched, hook_ids

from .patterns import callable_modules

Output = TypeVar("Output")


class Prompts(NamedTuple):
    """What a wrapper knows of the rows that it runs, and its module does not. Both lists count slots."""

    lengths: Sequence[int] | None  # None in a cached step, where no token is padding
    # A decision's row has one for each of its questions. It is None unless each row has a prompt to end.
    last_slots: Sequence[Sequence[int]] | None

    @classmethod
    def of(cls, lengths: Sequence[int]) -> "Prompts":
        return cls(lengths, [[length - 1] for length in lengths])


PROMPTS: ContextVar[Prompts | None] = ContextVar("prompts", default=None)
KEEPS_GRAPH: ContextVar[bool] = ContextVar("keeps_graph", default=False)  # `logits` then allows gradients.


@contextmanager
def running(prompts: Prompts | None) -> Iterator[None]:
    token = PROMPTS.set(prompts)
    try:
        yield
    finally:
        PROMPTS.reset(token)


def is_hooked(module: nn.Module) -> bool:
    """While a hook is on, inputs are not reordered, since a hook knows the rows only by their indices."""
    return all_are_watched() or bool(hook_ids(module.modules()))


def warn_of_padding(module: nn.Module, lengths: Sequence[int]) -> None:
    if len(set(lengths)) > 1 and is_hooked(module):
        cause = "a hook sees a batch that is padded on the right, so its shorter rows do not end at index -1"
        advice = "model.activations gives each input's own rows, and a patch can ask its site for the positions"
        warnings.warn(f"{cause}; {advice}", stacklevel=2)


@contextmanager
def hooked(root: nn.Module, paths: Iterable[str], hook: Callable[[str, Output], object]) -> Iterator[None]:
    """Calls `hook(path, output)` after each of the modules, in this thread. A result other than None is the output."""

    def forward_hook(path: str, module: nn.Module, inputs: object, output: Output) -> object:
        return hook(path, output)

    with ExitStack() as stack:
        for path in paths:
            module = root.get_submodule(path)
            stack.enter_context(module.register_forward_hook(ThreadHook(partial(forward_hook, path))))
        yield


@contextmanager
def router_logits(module: nn.Module) -> Iterator[list[Tensor]]:
    """Collects the logits [B, T, E] of each router that runs. Unlike those of `capture`, they keep their gradient.

    Call `backward` after the block, since gradient checkpointing would run the routers again.
    """
    seen: list[Tensor] = []
    record = ThreadHook(lambda gate, inputs, logits: seen.append(logits))
    with ExitStack() as stack:
        for part in module.modules():
            if isinstance(part, Experts):
                stack.enter_context(part.gate.register_forward_hook(record))
        yield seen


@contextmanager
def overriding(module: nn.Module, method: str, replacement: Callable[..., object]) -> Iterator[None]:
    """Replaces a method of this one module. Its hooks still fire."""
    with mock.patch.object(module, method, replacement):
        yield


@contextmanager
def checkpointing(module: nn.Module) -> Iterator[None]:
    """Each block's activations are computed again in the backward pass, instead of being kept."""

    def recomputed(forward: Callable[..., object], *arguments: object, **named: object) -> object:
        # The context tells a patch its tokens. The backward pass may run in another thread, or after another batch.
        return checkpoint(partial(copy_context().run, forward, **named), *arguments, use_reentrant=False)

    with ExitStack() as stack:
        for block in blocks_of(module).values():
            stack.enter_context(overriding(block, "forward", partial(recomputed, block.forward)))
        yield


def with_gradient(output: Output) -> Output:
    """Where all the weights before a module are frozen or packed, the graph starts at its output."""
    if not isinstance(output, Tensor) or not output.is_floating_point():
        return output
    # An identity gives its very input, and a view keeps apart the gradients of what else reads that.
    tracked = output.view_as(output) if output.requires_grad else output.detach().requires_grad_()
    tracked.retain_grad()
    return cast(Output, tracked)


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
