"""Mistakes in normalisation."""

import torch
from torch import Tensor

from refzoo.ops import LayerNorm, RMSNorm

from .mistake import Mistake, Site, changed

Norm = RMSNorm | LayerNorm
NORMS = (RMSNorm, LayerNorm)
EPSILONS = (1e-5, 1e-6, 1e-4, 1e-3, 1e-2, 1e-8, 1e-12)


def _skipped(site: Site[Norm, None], x: Tensor) -> Tensor:
    return x


def _other_epsilon(site: Site[Norm, float], x: Tensor) -> Tensor:
    with changed(site.module, eps=site.value):
        return site.right(x)


def _epsilon_outside(site: Site[RMSNorm, None], x: Tensor) -> Tensor:
    root_mean_square = x.square().mean(-1, keepdim=True).sqrt()
    return site.module.weight * x / (root_mean_square + site.module.eps)


def _without_weight(site: Site[Norm, None], x: Tensor) -> Tensor:
    with changed(site.module, weight=torch.ones_like(site.module.weight)):
        return site.right(x)


def _one_plus_weight(site: Site[Norm, None], x: Tensor) -> Tensor:
    with changed(site.module, weight=site.module.weight + 1):
        return site.right(x)


def _centred(site: Site[RMSNorm, None], x: Tensor) -> Tensor:
    return site.right(x - x.mean(-1, keepdim=True))


MISTAKES = (
    Mistake("a skipped Q/K norm", RMSNorm, _skipped, paths=r"[qk]_norm$"),
    Mistake("a norm epsilon of {:.2g}", NORMS, _other_epsilon, EPSILONS, fitted=True),
    Mistake("a norm epsilon added outside the square root", RMSNorm, _epsilon_outside),
    Mistake("a norm weight that is left out", NORMS, _without_weight),
    Mistake("a norm weight applied as 1 + w", NORMS, _one_plus_weight),
    Mistake("a norm that subtracts the mean, as LayerNorm does", RMSNorm, _centred),
    Mistake("a skipped norm", NORMS, _skipped),
)
