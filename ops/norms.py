"""Normalisation."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LayerNorm = nn.LayerNorm


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def rms_normed(x: Tensor, eps: float) -> Tensor:
    """x / sqrt(mean(x²) + eps), over the last axis. It is in float32 or better, since squares overflow float16."""
    wide = x.to(at_least_float32(x.dtype))
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)


class RMSNorm(nn.Module):
    """weight · x / sqrt(mean(x²) + eps), over the last axis."""

    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * rms_normed(x, self.eps).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


class OffsetRMSNorm(nn.Module):
    """(1 + weight) · x / sqrt(mean(x²) + eps). The sum is never rounded to 16 bits, which would lose a small weight."""

    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        normed = rms_normed(x, self.eps)
        return (normed * (1 + self.weight.to(normed.dtype))).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


class GatedRMSNorm(nn.Module):
    """weight · x / sqrt(mean(x²) + eps) · silu(z). The gate comes after the norm."""

    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        normed = rms_normed(x, self.eps)
        return (self.weight * normed * F.silu(z.to(normed.dtype))).to(x.dtype)


class UnitNorm(nn.Module):
    """x / sqrt(Σx² + eps), over the last axis. The result stays in float32 or better."""

    def __init__(self, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(at_least_float32(x.dtype))
        return wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + self.eps)


class FrozenBatchNorm(nn.BatchNorm1d):
    """Batch norm on its stored statistics, in training too: a batch's own would count its padding."""

    def forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
