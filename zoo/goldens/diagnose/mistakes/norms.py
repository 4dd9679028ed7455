"""Mistakes in normalisation. A gated norm takes its gate after x."""

import torch
from torch import Tensor

from refzoo.ops import LayerNorm, OffsetRMSNorm, RMSNorm
from refzoo.ops.norms import GatedRMSNorm, UnitNorm

from .mistake import Mistake, Site, changed, skipped, with_attributes

RootMeanSquare = RMSNorm | OffsetRMSNorm | GatedRMSNorm
Norm = RootMeanSquare | LayerNorm
RMS_NORMS = (RMSNorm, OffsetRMSNorm, GatedRMSNorm)
NORMS = (*RMS_NORMS, LayerNorm)
TIMES_WEIGHT = (RMSNorm, GatedRMSNorm, LayerNorm)  # These multiply by w, and not by 1 + w.
EPSILONS = (1e-5, 1e-6, 1e-4, 1e-3, 1e-2, 1e-8, 1e-12)


def _epsilon_outside(site: Site[RootMeanSquare, None], x: Tensor, *gate: Tensor) -> Tensor:
    mean_square = x.square().mean(-1, keepdim=True)
    same_inside = (mean_square.sqrt() + site.module.eps).square() - mean_square
    with changed(site.module, eps=same_inside):
        return site.right(x, *gate)


def _without_weight(site: Site[Norm, None], *arguments: Tensor) -> Tensor:
    neutral = 0.0 if isinstance(site.module, OffsetRMSNorm) else 1.0
    with changed(site.module, weight=torch.full_like(site.module.weight, neutral)):
        return site.right(*arguments)


def _centred(site: Site[RootMeanSquare, None], x: Tensor, *gate: Tensor) -> Tensor:
    return site.right(x - x.mean(-1, keepdim=True), *gate)


def _over_all_heads(site: Site[RootMeanSquare, None], x: Tensor) -> Tensor:
    own = x.square().mean(-1, keepdim=True)
    with changed(site.module, eps=own.mean(-2, keepdim=True) + site.module.eps - own):
        return site.right(x)


def _squares_in_float16(site: Site[RootMeanSquare, str], x: Tensor, *gate: Tensor) -> Tensor:
    squares = x.square() if site.value == "squares" else x.square().sum(-1, keepdim=True)
    return site.right(x, *gate) * squares.half().isfinite().all(-1, keepdim=True)


_other_epsilon = with_attributes(eps=lambda site: site.value)
_without_epsilon = with_attributes(eps=0.0)
_weight_shifted = with_attributes(weight=lambda site: site.module.weight + site.value)
MISTAKES = (
    Mistake("a skipped Q/K norm", (RMSNorm, OffsetRMSNorm, UnitNorm), skipped, paths=r"[qk]_norm$"),
    Mistake("a norm epsilon of {:.2g}", NORMS, _other_epsilon, EPSILONS, fitted=True),
    Mistake("an epsilon of {:.2g} in the L2 norm of q or k", UnitNorm, _other_epsilon, EPSILONS, fitted=True),
    Mistake("a norm epsilon added outside the square root", RMS_NORMS, _epsilon_outside),
    Mistake("a norm weight that is left out", NORMS, _without_weight),
    Mistake("a norm weight applied as 1 + w", TIMES_WEIGHT, _weight_shifted, (1,)),
    Mistake("1 added to a norm weight twice; a GGUF already holds 1 + w", OffsetRMSNorm, _weight_shifted, (1,)),
    Mistake("a norm weight applied as w, in place of 1 + w", OffsetRMSNorm, _weight_shifted, (-1,)),
    Mistake("a norm that subtracts the mean, as LayerNorm does", RMS_NORMS, _centred),
    Mistake("a Q/K norm over all heads at once", (RMSNorm, OffsetRMSNorm), _over_all_heads, paths=r"[qk]_norm$"),
    Mistake("a norm that overflows float16 in its {}", RMS_NORMS, _squares_in_float16, ("squares", "sum of squares")),
    Mistake("a norm with no epsilon, on a row of zeros", (*NORMS, UnitNorm), _without_epsilon, overflows=True),
    Mistake("a skipped norm", (RMSNorm, OffsetRMSNorm, LayerNorm), skipped),
)
