"""One attention for every model: grouped-query, causal, padded and cross."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .errors import require
from .norms import at_least_float32
from .watching import all_are_watched, hook_ids


def causal_mask(slots: Tensor, keys: int) -> Tensor:
    """[B, T, S]: the query in each of `slots` [B, T] sees the keys up to its own."""
    return torch.arange(keys, device=slots.device) <= slots[..., None]


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """[B, size]: True on the first `lengths` [B] entries of each row."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


class Attention(nn.Module):
    """softmax(q·kᵀ · scale + bias) · v, where each run of H / K query heads shares a key/value head.

    It runs through SDPA, unless `explicit` is set or a hook watches `probs`: only the explicit
    path has probabilities [B, H, T, S] to look at. A query that sees no key gives zeros.
    """

    def __init__(self, scale: float, dropout: float = 0.0, explicit: bool = False) -> None:
        super().__init__()
        self.scale = scale
        self.dropout = dropout
        self.explicit = explicit
        self.probs = nn.Identity()

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """q [B, T, H, Dh] and k, v [B, S, K, Dh] to [B, T, H·Dh].

        `mask` [B, T or 1, S] is True where a key is visible; None shows all. `bias` is [B, H, T, S].
        `is_causal` says, in place of both, that query i sees keys 0 to i.
        """
        require(not is_causal or (mask is None and bias is None), "give is_causal, or a mask and a bias, but not both")
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        mask = None if mask is None else mask[:, None]
        if self.explicit or hook_ids([self.probs]):
            if is_causal:
                mask = causal_mask(torch.arange(q.shape[2], device=q.device), k.shape[2])
            heads = self._explicit(q, k, v, mask, bias)
        else:
            heads = self._causal_sdpa(q, k, v) if is_causal else self._sdpa(q, k, v, mask, bias)
        return heads.transpose(1, 2).flatten(2)

    def _explicit(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None) -> Tensor:
        group = q.shape[1] // k.shape[1]
        wide = at_least_float32(q.dtype)
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        scores = q.to(wide) @ k.to(wide).mT * self.scale
        if bias is not None:
            scores = scores + bias
        if mask is None:
            probs = scores.softmax(-1)
        else:
            probs = scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1) * mask
        return F.dropout(self.probs(probs.to(v.dtype)), self.dropout, self.training) @ v

    def _causal_sdpa(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """With no mask, SDPA may choose flash attention, and skips the keys that are hidden."""
        group = q.shape[1] // k.shape[1]
        if group > 1 and not q.is_cpu:  # CUDA's kernel for float32, and for older GPUs, cannot share heads.
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        dropout = self.dropout if self.training else 0.0
        sdpa = _without_cudnn if q.is_cuda and not torch.compiler.is_compiling() else F.scaled_dot_product_attention
        return sdpa(q, k, v, None, dropout, is_causal=True, scale=self.scale, enable_gqa=q.is_cpu)

    def _sdpa(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None) -> Tensor:
        if bias is not None:
            mask = bias if mask is None else bias.masked_fill(~mask, -torch.inf)
        dropout = self.dropout if self.training else 0.0
        batch, heads, queries, head_dim = q.shape
        group = heads // k.shape[1]
        # With a mask, CUDA's memory-efficient kernel needs as many key heads as query heads. So either the keys and
        # values are repeated, or a group's queries go end to end and the mask is repeated, whichever copies less.
        if group > 1 and (bias is not None or queries > 2 * k.shape[1] * head_dim):
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        elif group > 1:
            q = q.reshape(batch, -1, group * queries, head_dim)
            if mask is not None and mask.shape[2] > 1:
                mask = mask.repeat(1, 1, group, 1)
        sdpa = _without_cudnn if q.is_cuda and not torch.compiler.is_compiling() else F.scaled_dot_product_attention
        return sdpa(q, k, v, mask, dropout, scale=self.scale).reshape(batch, heads, queries, -1)


_OWN_FORWARD = Attention.forward


def needs_its_mask(attend: nn.Module) -> bool:
    """A hook, or any other forward than ours, may read or change the mask, and knows nothing of `is_causal`."""
    is_ours = type(attend) is Attention and Attention.forward is _OWN_FORWARD and "forward" not in attend.__dict__
    return not is_ours or all_are_watched() or bool(hook_ids(attend.modules()))


def _without_cudnn(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, **options: Any) -> Tensor:
    """cuDNN's attention makes a new plan for every length, which takes far longer than a decode step."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, **options)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
