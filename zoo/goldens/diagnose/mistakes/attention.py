"""Mistakes in attention: its scale, its heads, its cache and its mask."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from refzoo.ops import Attention

from .mistake import Mistake, Setting, Site, with_attributes

SCALE_FACTORS = (0.5, math.sqrt(0.5), 1.05, math.sqrt(2), 2.0)
GROUP_SIZES = (2, 3, 4, 8)
EXP_RANGE = 85  # It is a little less than ln of float32's largest, since the values multiply the sum.
STALE_PARTS = ("key and value", "key", "value")


def _tiled_heads(site: Site[Attention, None], q: Tensor, k: Tensor, v: Tensor, *rest: Tensor | None) -> Tensor:
    copies = (1, 1, q.shape[2] // k.shape[2], 1)
    return site.right(q, k.repeat(copies), v.repeat(copies), *rest)


def _grouped_by(site: Site[Attention, int], q: Tensor, k: Tensor, v: Tensor, *rest: Tensor | None) -> Tensor:
    shared = (torch.arange(q.shape[2], device=q.device) // site.value % k.shape[2]).tolist()
    return site.right(q, k[:, :, shared], v[:, :, shared], *rest)


def _grouped_by_at_most(site: Site[Attention, int], q: Tensor, k: Tensor, v: Tensor, *rest: Tensor | None) -> Tensor:
    shared = (torch.arange(q.shape[2], device=q.device) // site.value).clamp(max=k.shape[2] - 1).tolist()
    return site.right(q, k[:, :, shared], v[:, :, shared], *rest)


def masked_scores(attention: Attention, q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    """[B, T, H, S]"""
    keys = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    scores = torch.einsum("bthd,bshd->bths", q, keys) * attention.scale
    return scores if mask is None else scores.masked_fill(~mask[:, :, None], -torch.inf)


def _naive_softmax(
    site: Site[Attention, None], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *bias: Tensor
) -> Tensor:
    """A query is lost where its largest score leaves the range of float32's exp."""
    is_lost = masked_scores(site.module, q, k, mask).logsumexp(-1).abs() > EXP_RANGE
    return site.right(q, k, v, mask, *bias).masked_fill(is_lost.repeat_interleave(v.shape[-1], -1), torch.nan)


def _stale(content: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """The newest slot holds `content` of the slot before it: in the keys, the values or both."""

    def spoil(cached: Tensor) -> Tensor:
        earlier = cached[:, :-1]
        return torch.cat((earlier, content(earlier[:, -1:])), 1)

    def wrong(site: Site[Attention, str], q: Tensor, k: Tensor, v: Tensor, *rest: Tensor | None) -> Tensor:
        if "key" in site.value:
            k = spoil(k)
        if "value" in site.value:
            v = spoil(v)
        return site.right(q, k, v, *rest)

    return wrong


def _extra_slot(site: Site[Attention, None], q: Tensor, k: Tensor, v: Tensor, *rest: Tensor | None) -> Tensor:
    one_more_slot = (0, 0, 0, 0, 0, 1)
    return site.right(q, F.pad(k, one_more_slot), F.pad(v, one_more_slot))


def seeing(visible: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """`visible` gives the mask, from each query's own slot [T, 1] and the keys' slots [S]."""

    def wrong(
        site: Site[Attention, Setting], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *bias: Tensor
    ) -> Tensor:
        queries, keys = q.shape[1], k.shape[1]
        slots = torch.arange(keys, device=q.device)
        own = torch.arange(keys - queries, keys, device=q.device)[:, None]
        return site.right(q, k, v, visible(own, slots).expand(1, queries, keys), *bias)

    return wrong


def _mask_shifted(site: Site[Attention, int], *arguments: Tensor | None) -> Tensor:
    return seeing(lambda own, slots: slots <= own + site.value)(site, *arguments)


_scaled_without_root = with_attributes(scale=lambda site: site.module.scale**2)
_other_scale = with_attributes(scale=lambda site: site.module.scale * site.value)
_in_steps = partial(Mistake, in_steps=True)
_in_the_mask = partial(Mistake, needs_whole_pass=True)
MISTAKES = (
    Mistake("an attention scale of 1, in place of 1/√(head size)", Attention, with_attributes(scale=1.0)),
    Mistake("an attention scale of 1/(head size), without the square root", Attention, _scaled_without_root),
    Mistake("an attention scale {:.4g} times the right one", Attention, _other_scale, SCALE_FACTORS, fitted=True),
    Mistake(
        "head grouping by h mod K, where runs of query heads should share a key/value head", Attention, _tiled_heads
    ),
    Mistake("head grouping in runs of {} query heads, which is not H / K", Attention, _grouped_by, GROUP_SIZES),
    Mistake(
        "head grouping in runs of {} query heads, with the rest on the last key/value head",
        Attention,
        _grouped_by_at_most,
        (1, *GROUP_SIZES),
    ),
    Mistake(
        "a softmax that overflows, since it does not subtract the largest score",
        Attention,
        _naive_softmax,
        overflows=True,
    ),
    _in_steps(
        "a stale cache slot: the step's own {} is still zero",
        Attention,
        _stale(lambda previous: 0 * previous),
        STALE_PARTS,
    ),
    _in_steps(
        "a stale cache slot: the step reads the previous token's {} as its own",
        Attention,
        _stale(torch.clone),
        STALE_PARTS,
    ),
    _in_steps(
        "a stale cache slot: the step does not see its own key", Attention, seeing(lambda own, slots: slots < own)
    ),
    _in_steps(
        "a stale cache slot: the step overwrites the previous token's",
        Attention,
        seeing(lambda own, slots: slots != own - 1),
    ),
    _in_steps("a stale cache slot: the step sees one slot past its own", Attention, _extra_slot),
    _in_the_mask(
        "a causal mask that ignores the cached tokens", Attention, seeing(lambda own, slots: slots <= own - own[0])
    ),
    _in_the_mask("no causal mask in attention", Attention, seeing(lambda own, slots: slots >= 0)),
    _in_the_mask("a causal mask that is off by {:+d}", Attention, _mask_shifted, (1, -1)),
)
