"""Mistakes in what a Gated DeltaNet keeps from one call to the next: its matrix, and its convolution's window."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from refzoo.loaders.dtypes import parse_dtype
from refzoo.ops import CausalConvolution, DeltaRule, GatedDeltaNet, Placement
from refzoo.ops.delta_net import DeltaState
from refzoo.watching import overriding

from .delta_net import RuleOutputs
from .mistake import Mistake, Site

Cuts = list[int]  # the positions at which a port starts a new call, within one of our passes
Forgetting = Callable[[GatedDeltaNet, Cuts], AbstractContextManager[None]]
HALF_DTYPES = ("bfloat16", "float16")
PADDED = "zeroed padding after the prompt, left in the state"
PADDING_COUNTS = range(1, 8)
PADDING_MULTIPLES = (16, 32, 64)


def _without_state(site: Site[DeltaRule, None], *arguments: Tensor) -> Tensor:
    *inputs, state = arguments
    return site.right(*inputs, torch.zeros_like(state))


def _state_not_stored(site: Site[DeltaRule, None], *arguments: Tensor) -> RuleOutputs:
    readout, _ = site.right(*arguments)
    return readout, arguments[-1]


def _without_window(site: Site[CausalConvolution, None], x: Tensor, window: Tensor, real: Tensor | None) -> Tensor:
    return site.right(x, torch.zeros_like(window), real)


def _window_not_moved(site: Site[CausalConvolution, None], x: Tensor, window: Tensor, real: Tensor | None) -> Tensor:
    return window


def _state_rounded(site: Site[DeltaRule, str], *arguments: Tensor) -> RuleOutputs:
    """The incoming state is rounded too, since a port may save its state before it rounds it."""
    dtype = parse_dtype(site.value)
    *inputs, state = arguments
    readout, next_state = site.right(*inputs, state.to(dtype).to(state.dtype))
    return readout, next_state.to(dtype).to(state.dtype)


def _forgetting_window(net: GatedDeltaNet, cuts: Cuts) -> AbstractContextManager[None]:
    right = net.conv1d.forward

    def in_pieces(x: Tensor, window: Tensor, real: Tensor | None) -> Tensor:
        return torch.cat([right(piece, torch.zeros_like(window)) for piece in x.tensor_split(cuts, 1)], 1)

    return overriding(net.conv1d, "forward", in_pieces)


def _forgetting_matrix(net: GatedDeltaNet, cuts: Cuts) -> AbstractContextManager[None]:
    right = net.rule.forward

    def wiped(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> RuleOutputs:
        total_decay = g.index_fill(1, torch.tensor(cuts, device=g.device), -torch.inf)
        return right(q, k, v, total_decay, beta, state)

    return overriding(net.rule, "forward", wiped)


def _in_pieces(*forgettings: Forgetting, repeats: bool) -> Callable[..., Tensor]:
    """The port's first piece has `value` tokens. If it `repeats`, so have the others; if not, the rest is one."""

    def wrong(site: Site[GatedDeltaNet, int], x: Tensor, *rest: object) -> Tensor:
        cuts = list(range(site.value, x.shape[1], site.value))
        if not cuts:
            return site.right(x, *rest)
        with ExitStack() as stack:
            for forgetting in forgettings:
                stack.enter_context(forgetting(site.module, cuts if repeats else cuts[:1]))
            return site.right(x, *rest)

    return wrong


def _padded(site: Site[GatedDeltaNet, int], x: Tensor, placement: Placement, state: DeltaState | None) -> Tensor:
    if state is None or site.run.prefix or not site.value:  # Only a prompt is padded.
        return site.right(x, placement, state)
    with overriding(site.module.state, "forward", partial(_take_in_zeros, site.module, site.value, state)):
        return site.right(x, placement, state)


def _padded_to_a_multiple(
    site: Site[GatedDeltaNet, int], x: Tensor, placement: Placement, state: DeltaState | None
) -> Tensor:
    count = -x.shape[1] % site.value
    return _padded(replace(site, value=count), x, placement, state)


def _take_in_zeros(net: GatedDeltaNet, count: int, state: DeltaState, matrix: Tensor) -> Tensor:
    """Moves the window past `count` inputs of zeros, and gives the matrix after them. No hook sees these tokens."""
    batch, _, channels = state.window.shape
    mixed = matrix.new_zeros(batch, count, channels)
    q, k, v = F.silu(net.conv1d.forward(mixed, state.window)).split(net.widths, -1)
    state.window = net.conv1d.next_window(mixed, state.window)
    q = net.q_norm.forward(q.unflatten(-1, net.key_shape))
    k = net.k_norm.forward(k.unflatten(-1, net.key_shape))
    projected = matrix.new_zeros(batch, count, len(net.A_log))
    g = net.decay.forward(projected, net.A_log, net.dt_bias)
    _, matrix = net.rule.forward(q, k, v.unflatten(-1, net.value_shape), g, projected.sigmoid(), matrix)
    return matrix


DROPPED = {
    "the convolution's window": (_forgetting_window,),
    "the state": (_forgetting_matrix,),
    "the state and the convolution's window": (_forgetting_window, _forgetting_matrix),
}
_in_steps = partial(Mistake, in_steps=True)
MISTAKES = (
    _in_steps("a cached step that starts from an empty state", DeltaRule, _without_state),
    _in_steps("a cached step that does not store its state", DeltaRule, _state_not_stored),
    _in_steps("a cached step whose convolution has an empty window", CausalConvolution, _without_window),
    _in_steps(
        "a cached step that does not move the convolution's window",
        CausalConvolution,
        _window_not_moved,
        method="next_window",
    ),
    *(
        Mistake(
            f"{what} dropped when several tokens follow a cache, first at position {{}}",
            GatedDeltaNet,
            _in_pieces(*forgettings, repeats=repeats),
            values_at=lambda first_wrong: [first_wrong] if first_wrong else [],
        )
        for what, forgettings in DROPPED.items()
        for repeats in (True, False)
    ),
    Mistake("a state that is kept in {}", DeltaRule, _state_rounded, HALF_DTYPES, rounds=True),
    Mistake(PADDED, GatedDeltaNet, _padded, PADDING_COUNTS),
    Mistake(PADDED, GatedDeltaNet, _padded_to_a_multiple, PADDING_MULTIPLES),
)
