"""The known mistakes of ports. Each is a forward that stands in for one kind of module's own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.models import Conformer
from refzoo.models.conformer import RelativeAttention, RelativePositions
from refzoo.ops import Attention, GatedFeedForward, LayerNorm, LogMel, RMSNorm, Rope, RopeConfig, Rotate
from refzoo.ops.log_mel import FFT_SIZE, HOP, WINDOW
from refzoo.ops.norms import FrozenBatchNorm

from .runs import Probabilities


class Site(NamedTuple):
    module: Any
    right: Callable[..., Tensor]  # the method that is being replaced
    value: Any
    rope: Any  # the model's `Rope`, if it has one


@dataclass(frozen=True)
class Mistake:
    cause: str  # formatted with the value
    kinds: Any  # module classes
    wrong: Callable[..., Tensor]  # takes a Site, then the method's arguments
    values: Sequence[Any] = (None,)
    fitted: bool = False  # the value is any positive number, and is sought from `values` on
    paths: str = ""  # a pattern that the module's path must contain
    method: str = "forward"
    in_steps: bool = False  # it needs a cache


def _rope(change: Callable[[RopeConfig, Any, int], RopeConfig]) -> Callable[..., Tensor]:
    def wrong(site: Site, x: Tensor, rotation: Any) -> Tensor:
        config = change(site.rope.config, site.value, x.shape[-1])
        return Rotate(config.pairing).forward(x, Rope(config, x.shape[-1])(rotation.positions, x.dtype))

    return wrong


def _moved(move: Callable[[Tensor, Any], Tensor]) -> Callable[..., Tensor]:
    return lambda site, x, rotation: site.right(x, site.rope.forward(move(rotation.positions, site.value), x.dtype))


def _with(**changes: Callable[[Site], Any]) -> Callable[..., Tensor]:
    """The right forward, with attributes of the module changed for the call."""

    def wrong(site: Site, *arguments: Any) -> Tensor:
        holders = {
            name: site.module._parameters if name in site.module._parameters else vars(site.module) for name in changes
        }
        before, after = (
            {name: holders[name][name] for name in changes},
            {name: get(site) for name, get in changes.items()},
        )
        try:
            for name, holder in holders.items():
                holder[name] = after[name]
            return site.right(*arguments)
        finally:
            for name, holder in holders.items():
                holder[name] = before[name]

    return wrong


def _seeing(visible: Callable[[Tensor, Tensor, Any], Tensor]) -> Callable[..., Tensor]:
    """`visible` takes each query's own slot [T, 1], the keys' slots [S] and the value."""

    def wrong(site: Site, q: Tensor, k: Tensor, v: Tensor, mask: Any = None, *bias: Any) -> Tensor:
        slots = torch.arange(k.shape[1], device=q.device)
        own = torch.arange(q.shape[1], device=q.device)[:, None] + k.shape[1] - q.shape[1]
        return site.right(q, k, v, visible(own, slots, site.value).expand(1, len(own), len(slots)), *bias)

    return wrong


def _tiled(site: Site, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    copies = (1, 1, q.shape[2] // k.shape[2], 1)
    return site.right(q, k.repeat(copies), v.repeat(copies), *rest)


def _stale(content: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """The newest slot holds `content` of the slots before it: in the keys, the values or both."""

    def wrong(site: Site, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        k, v = (
            torch.cat((x[:, :-1], content(x[:, :-1])), 1) if part in site.value else x
            for part, x in (("key", k), ("value", v))
        )
        return site.right(q, k, v, *rest)

    return wrong


def _extra_slot(site: Site, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return site.right(q, F.pad(k, (0, 0, 0, 0, 0, 1)), F.pad(v, (0, 0, 0, 0, 0, 1)))


def _transposed(site: Site, x: Tensor) -> Tensor:
    weight = site.module.weight.to(x.dtype)
    return F.linear(x, weight.reshape(weight.shape[::-1]).T, site.module.bias)


def _reordered(site: Site, x: Tensor) -> Tensor:
    halves = (-1, 2, site.rope.head_dim // 2) if site.value == "adjacent" else (-1, site.rope.head_dim // 2, 2)
    return site.right(x).unflatten(-1, halves).mT.flatten(-3)


def _gate_swapped(site: Site, x: Tensor) -> Tensor:
    mlp = site.module
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    return mlp.down_proj(mlp.gated(mlp.act_fn(up) * gate))


def _spectrum(periodic: bool, padding: str) -> Callable[..., Tensor]:
    def wrong(site: Site, x: Tensor) -> Tensor:
        window = torch.hann_window(WINDOW, periodic, dtype=x.dtype, device=x.device)
        return torch.stft(x, FFT_SIZE, HOP, WINDOW, window, pad_mode=padding, return_complex=True).abs().square()

    return wrong


def _biased_deviation(site: Site, x: Tensor, frames: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(x[:, :-1], 1, correction=0, keepdim=True)
    return F.pad((x[:, :-1] - mean) / (deviation + 1e-5), (0, 0, 0, 1))


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "SiLU": F.silu,
    "ReLU": F.relu,
    "exact GELU": F.gelu,
    "tanh GELU": partial(F.gelu, approximate="tanh"),
    "sigmoid GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
    "none": lambda x: x,
}
NORMS, PARTS = (RMSNorm, LayerNorm), ("key and value", "key", "value")
WITH_BIAS = (nn.Linear, nn.Conv1d, nn.Conv2d, LayerNorm)

# transcribe.cpp differs from the reference in these three ways, and is not wrong for it.
NO_DITHER = Mistake("a front end without dither", LogMel, _with(dither=lambda site: 0.0))
ROUNDED_FILTERBANK = Mistake(
    "the checkpoint's own mel filterbank, which is rounded to BF16",
    LogMel,
    lambda site: site.right().bfloat16().double(),
    method="filterbank",
)
NO_MASKS = Mistake(
    "no padding masks: the last mel frame is taken for audio",
    Conformer,
    lambda site, x: site.right(F.pad(x, (0, 0, 0, 1))),
)

# Where two mistakes give the same tensor, the earlier one is named.
MISTAKES = (
    Mistake(
        "RoPE pairing on {} pairs",
        Rotate,
        _rope(lambda rope, v, _: replace(rope, pairing=v.removesuffix("-split"))),
        ("adjacent", "half-split"),
    ),
    Mistake(
        "a RoPE base (theta) of {:,.0f}",
        Rotate,
        _rope(lambda rope, v, _: replace(rope, base=max(v, 1.01))),
        (1e3, 1e4, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7),
        fitted=True,
    ),
    Mistake(
        "RoPE without the checkpoint's scale (YaRN, Llama 3 or linear)",
        Rotate,
        _rope(lambda rope, *_: RopeConfig(rope.base, width=rope.width)),
    ),
    Mistake(
        "a RoPE frequency scale of {:.4g}",
        Rotate,
        _rope(lambda rope, v, _: replace(rope, scale=v)),
        (0.125, 0.25, 0.5, 0.9, 2.0, 4.0),
        fitted=True,
    ),
    Mistake("RoPE positions off by {:+d}", Rotate, _moved(lambda positions, v: positions + v), (1, -1, 2)),
    Mistake("RoPE positions that stay at 0", Rotate, _moved(lambda positions, _: positions * 0)),
    Mistake("RoPE turning the wrong way", Rotate, _moved(lambda positions, _: -positions)),
    Mistake(
        "RoPE on only half of each head",
        Rotate,
        _rope(lambda rope, _, size: replace(rope, width=size // 4 * 2, factors=None)),
    ),
    Mistake("a skipped Q/K norm", RMSNorm, lambda site, x: x, paths=r"[qk]_norm$"),
    Mistake(
        "a norm epsilon of {:.2g}",
        NORMS,
        _with(eps=lambda site: site.value),
        (1e-5, 1e-6, 1e-4, 1e-3, 1e-2, 1e-8, 1e-12),
        fitted=True,
    ),
    Mistake(
        "a norm epsilon added outside the square root",
        RMSNorm,
        lambda site, x: site.module.weight * x / (x.square().mean(-1, True).sqrt() + site.module.eps),
    ),
    Mistake("a norm weight that is left out", NORMS, _with(weight=lambda site: torch.ones_like(site.module.weight))),
    Mistake("a norm weight applied as 1 + w", NORMS, _with(weight=lambda site: site.module.weight + 1)),
    Mistake(
        "a norm that subtracts the mean, as LayerNorm does", RMSNorm, lambda site, x: site.right(x - x.mean(-1, True))
    ),
    Mistake("a skipped norm", NORMS, lambda site, x: x),
    Mistake(
        "another activation function ({})",
        (nn.SiLU, nn.ReLU, nn.GELU),
        lambda site, x: ACTIVATIONS[site.value](x),
        tuple(ACTIVATIONS),
    ),
    Mistake("the activation function on the up projection instead of the gate", GatedFeedForward, _gate_swapped),
    Mistake("an attention scale of 1, in place of 1/√(head size)", Attention, _with(scale=lambda site: 1.0)),
    Mistake(
        "an attention scale of 1/(head size), without the square root",
        Attention,
        _with(scale=lambda site: site.module.scale**2),
    ),
    Mistake(
        "an attention scale {:.4g} times the right one",
        Attention,
        _with(scale=lambda site: site.module.scale * site.value),
        (0.5, math.sqrt(0.5), 1.05, math.sqrt(2), 2.0),
        fitted=True,
    ),
    Mistake("head grouping by h mod K, where runs of query heads should share a key/value head", Attention, _tiled),
    Mistake(
        "a stale cache slot: the step's own {} is still zero",
        Attention,
        _stale(lambda x: 0 * x[:, -1:]),
        PARTS,
        in_steps=True,
    ),
    Mistake(
        "a stale cache slot: the step reads the previous token's {} as its own",
        Attention,
        _stale(lambda x: x[:, -1:]),
        PARTS,
        in_steps=True,
    ),
    Mistake(
        "a stale cache slot: the step does not see its own key",
        Attention,
        _seeing(lambda own, slots, _: slots < own),
        in_steps=True,
    ),
    Mistake(
        "a stale cache slot: the step overwrites the previous token's",
        Attention,
        _seeing(lambda own, slots, _: slots != own - 1),
        in_steps=True,
    ),
    Mistake("a stale cache slot: the step sees one slot past its own", Attention, _extra_slot, in_steps=True),
    Mistake(
        "a causal mask that ignores the cached tokens", Attention, _seeing(lambda own, slots, _: slots <= own - own[0])
    ),
    Mistake("no causal mask in attention", Attention, _seeing(lambda own, slots, _: slots >= 0)),
    Mistake("a causal mask that is off by {:+d}", Attention, _seeing(lambda own, slots, v: slots <= own + v), (1, -1)),
    Mistake("a lost bias", WITH_BIAS, _with(bias=lambda site: None)),
    Mistake("a transposed weight matrix", nn.Linear, _transposed),
    Mistake(
        "Q and K rows permuted to {} order within each head",
        nn.Linear,
        _reordered,
        ("adjacent", "half-split"),
        paths=r"^model\.layers\..*[qk]_proj$",
    ),
    Mistake(
        "the score bias left out",
        Probabilities,
        lambda site, logits, question, config: site.right(logits, question, replace(config, score_bias={})),
    ),
    Mistake("a biased standard deviation in the mel normalisation", LogMel, _biased_deviation, method="normalise"),
    Mistake(
        "a periodic Hann window, in place of the symmetric one", LogMel, _spectrum(True, "constant"), method="power"
    ),
    Mistake("reflect padding of the samples, in place of zeros", LogMel, _spectrum(False, "reflect"), method="power"),
    NO_DITHER,
    ROUNDED_FILTERBANK,
    NO_MASKS,
    Mistake(
        "the position biases u and v swapped",
        RelativeAttention,
        _with(bias_u=lambda site: site.module.bias_v, bias_v=lambda site: site.module.bias_u),
    ),
    Mistake("relative position offsets reversed", RelativePositions, lambda site, x: site.right(x).flip(1)),
    Mistake(
        "relative position offsets reversed",
        RelativeAttention,
        lambda site, x, offsets, valid: site.right(x, offsets.flip(1), valid),
    ),
    Mistake(
        "batch norm in training mode, on the clip's own statistics",
        FrozenBatchNorm,
        lambda site, x: F.batch_norm(x, None, None, site.module.weight, site.module.bias, True),
    ),
    Mistake(
        "a constant factor of {:.6g}",
        (nn.Linear, nn.Embedding, *NORMS),
        lambda site, x: site.right(x) * site.value,
        (1.01,),
        fitted=True,
    ),
)
