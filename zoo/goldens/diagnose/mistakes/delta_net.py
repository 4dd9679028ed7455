"""Mistakes in what a Gated DeltaNet computes. Those in what it remembers are in `delta_state.py`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.ops import CausalConvolution, DeltaRule, GatedDeltaNet
from refzoo.ops.delta_net import Decay
from refzoo.ops.norms import GatedRMSNorm, UnitNorm, rms_normed
from refzoo.watching import overriding

from .mistake import Mistake, Site, changed, skipped, with_attributes

RuleOutputs = tuple[Tensor, Tensor]  # the readouts and the next state
TILED_PROJECTIONS = ("in_proj_qkv", "in_proj_b", "in_proj_a", "in_proj_z")


def _clamped_length(site: Site[UnitNorm, None], x: Tensor) -> Tensor:
    return F.normalize(x, dim=-1, eps=site.module.eps)


def _weights_swapped(site: Site[GatedDeltaNet, None], *arguments: object) -> Tensor:
    a, b = site.module.in_proj_a, site.module.in_proj_b
    a_forward, b_forward = a.forward, b.forward
    with overriding(a, "forward", b_forward), overriding(b, "forward", a_forward):
        return site.right(*arguments)


def _outputs_swapped(site: Site[GatedDeltaNet, None], *arguments: object) -> Tensor:
    """Each projection is right under its own name, and goes where the other should."""
    with changed(site.module, in_proj_a=site.module.in_proj_b, in_proj_b=site.module.in_proj_a):
        return site.right(*arguments)


def _exponential_twice(site: Site[Decay, None], a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    return site.right(a, -a_log.exp(), dt_bias)


def _without_exponential(site: Site[Decay, None], a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    return a_log * F.softplus(a + dt_bias)


def _without_dt_bias(site: Site[Decay, None], a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    return site.right(a, a_log, torch.zeros_like(dt_bias))


def _tiled_places(key_heads: int, heads: int) -> Tensor:
    """The place of each of our value heads in a GGUF, which deals them to the key heads in turn."""
    return torch.arange(heads).view(-1, key_heads).T.flatten()


def _paired(key_head_of: Callable[[int, int], Tensor]) -> Callable[..., RuleOutputs]:
    """`key_head_of` gives each value head's key head, from the numbers of key heads and of value heads."""

    def wrong(site: Site[DeltaRule, None], q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> RuleOutputs:
        chosen = key_head_of(k.shape[2], v.shape[2])
        readout, state = site.right(q[:, :, chosen], k[:, :, chosen], v, *rest)
        return readout, state

    return wrong


def _in_turn(key_heads: int, heads: int) -> Tensor:
    return torch.arange(heads) % key_heads


def _in_runs_of_places(key_heads: int, heads: int) -> Tensor:
    return _tiled_places(key_heads, heads) // (heads // key_heads)


def _rows_tiled(site: Site[GatedDeltaNet, str], *arguments: object) -> Tensor:
    net = site.module
    key_heads, _ = net.key_shape
    heads, _ = net.value_shape
    projection = net.get_submodule(site.value)
    right = projection.forward
    before_values = sum(net.widths[:2]) if projection is net.in_proj_qkv else 0

    def tiled(x: Tensor) -> Tensor:
        others, values = right(x).tensor_split([before_values], -1)
        by_place = values.unflatten(-1, (heads, -1))[:, :, _tiled_places(key_heads, heads).argsort()]
        return torch.cat((others, by_place.flatten(2)), -1)

    with overriding(projection, "forward", tiled):
        return site.right(*arguments)


def _columns_tiled(site: Site[GatedDeltaNet, None], *arguments: object) -> Tensor:
    net = site.module
    key_heads, _ = net.key_shape
    heads, _ = net.value_shape
    right = net.out_proj.forward

    def tiled(y: Tensor) -> Tensor:
        return right(y.unflatten(-1, net.value_shape)[:, :, _tiled_places(key_heads, heads)].flatten(2))

    with overriding(net.out_proj, "forward", tiled):
        return site.right(*arguments)


def _decay_after_reading(
    site: Site[DeltaRule, None], q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor
) -> RuleOutputs:
    group = v.shape[2] // k.shape[2]
    q, k = q.repeat_interleave(group, 2), k.repeat_interleave(group, 2)
    readouts = []
    for t in range(v.shape[1]):
        query, key, value = q[:, t, :, None], k[:, t, :, None], v[:, t, :, None]  # Each is one row.
        correction = beta[:, t, :, None, None] * (value - key @ state)
        state = state * g[:, t, :, None, None].exp() + key.mT @ correction
        readouts.append(site.module.scale * query @ state)
    return torch.cat(readouts, 2).transpose(1, 2), state


def _overflowing(site: Site[DeltaRule, None], q: Tensor, k: Tensor, v: Tensor, g: Tensor, *rest: Tensor) -> RuleOutputs:
    """A head is lost where a chunk's decay, negated, is too much for float32's exp."""
    readout, state = site.right(q, k, v, g, *rest)
    by_chunk = torch.stack([chunk.sum(1) for chunk in g.split(site.module.chunk, 1)])
    is_lost = (-by_chunk).float().exp().isinf().any(0)  # [B, H]
    return readout.masked_fill(is_lost[:, None, :, None], torch.nan), state.masked_fill(
        is_lost[..., None, None], torch.nan
    )


def _gate_first(site: Site[GatedRMSNorm, None], x: Tensor, z: Tensor) -> Tensor:
    return site.module.weight * rms_normed(x * F.silu(z), site.module.eps)


def _sigmoid_gate(site: Site[GatedRMSNorm, None], x: Tensor, z: Tensor) -> Tensor:
    return site.module.weight * rms_normed(x, site.module.eps) * z.sigmoid()


_taps_reversed = with_attributes(weight=lambda site: site.module.weight.flip(-1))
_unscaled = with_attributes(scale=1.0)
SWAPPED = "the projections a (for the decay) and b (for β) swapped"
MISTAKES = (
    Mistake("the convolution's taps reversed", CausalConvolution, _taps_reversed),
    Mistake("no SiLU after the convolution", nn.SiLU, skipped, paths=r"linear_attn\.act_fn$"),
    Mistake("q or k divided by max(‖x‖, eps), in place of √(Σx² + eps)", UnitNorm, _clamped_length),
    Mistake(SWAPPED, GatedDeltaNet, _weights_swapped),
    Mistake(SWAPPED, GatedDeltaNet, _outputs_swapped),
    Mistake("−exp applied twice to A_log; a GGUF's ssm_a is already −exp(A_log)", Decay, _exponential_twice),
    Mistake("A_log used as it is, in place of −exp(A_log)", Decay, _without_exponential),
    Mistake("a decay without dt_bias", Decay, _without_dt_bias),
    Mistake("grouped value heads taken for tiled ones: head h reads key head h mod K", DeltaRule, _paired(_in_turn)),
    Mistake(
        "a GGUF's tiled value heads taken for grouped ones: runs of them share a key head",
        DeltaRule,
        _paired(_in_runs_of_places),
    ),
    Mistake("the value heads of {} in a GGUF's tiled order", GatedDeltaNet, _rows_tiled, TILED_PROJECTIONS),
    Mistake("the columns of out_proj in a GGUF's tiled order", GatedDeltaNet, _columns_tiled),
    Mistake("the delta rule's queries without their scale of 1/√(key size)", DeltaRule, _unscaled),
    Mistake("the decay applied after Sᵀk is read, in place of before", DeltaRule, _decay_after_reading),
    Mistake(
        "an overflow in the chunked delta rule, where exp(Gᵢ − Gⱼ) is formed from factors or masked after the exp",
        DeltaRule,
        _overflowing,
        overflows=True,
    ),
    Mistake("the gate z applied before the norm, in place of after it", GatedRMSNorm, _gate_first),
    Mistake("a sigmoid as the gated norm's gate, in place of SiLU", GatedRMSNorm, _sigmoid_gate),
)
