"""Mistakes in how a layer's weights are loaded or applied."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.ops import LayerNorm

from .mistake import Mistake, Site, with_attributes
from .norms import NORMS


def _transposed(site: Site[nn.Linear, None], x: Tensor) -> Tensor:
    weight = site.module.weight.to(x.dtype)
    return F.linear(x, weight.reshape(weight.shape[::-1]).T, site.module.bias)


def _reordered_rows(site: Site[nn.Linear, str], x: Tensor) -> Tensor:
    pairs = site.rope.head_dim // 2
    by_head = (-1, 2, pairs) if site.value == "adjacent" else (-1, pairs, 2)
    return site.right(x).unflatten(-1, by_head).mT.flatten(-3)


def _first_shard(site: Site[nn.Linear, int], x: Tensor) -> Tensor:
    return site.right(x * (torch.arange(x.shape[-1], device=x.device) < x.shape[-1] // site.value))


def _without_last(site: Site[nn.Linear, int], x: Tensor) -> Tensor:
    return site.right(x * (torch.arange(x.shape[-1], device=x.device) < x.shape[-1] - site.value))


def _capped(site: Site[nn.Linear, float], x: Tensor) -> Tensor:
    return site.value * (site.right(x) / site.value).tanh()


def _scaled(site: Site[nn.Module, float], *arguments: Tensor) -> Tensor:
    return site.right(*arguments) * site.value


MISTAKES = (
    Mistake("a lost bias", (nn.Linear, nn.Conv1d, nn.Conv2d, LayerNorm), with_attributes(bias=None)),
    Mistake("a soft cap of {:.4g} on the logits", nn.Linear, _capped, (30.0, 50.0), paths="^lm_head$", fitted=True),
    Mistake("a product over only the first of {} shards of its inputs", nn.Linear, _first_shard, (2, 4)),
    Mistake("a product that drops its last {} inputs", nn.Linear, _without_last, (1, 32)),
    Mistake("a transposed weight matrix", nn.Linear, _transposed),
    Mistake(
        "Q and K rows permuted to {} order within each head",
        nn.Linear,
        _reordered_rows,
        ("adjacent", "half-split"),
        paths=r"[qk]_proj$",
        needs_rope=True,
    ),
)
CONSTANT_FACTOR = Mistake(
    "a constant factor of {:.6g}", (nn.Linear, nn.Embedding, *NORMS), _scaled, (1.01,), fitted=True
)
