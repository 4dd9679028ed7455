"""Mistakes in feed-forward layers and their activation functions."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.ops import GatedFeedForward

from .mistake import Mistake, Site

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "SiLU": F.silu,
    "ReLU": F.relu,
    "exact GELU": F.gelu,
    "tanh GELU": partial(F.gelu, approximate="tanh"),
    "sigmoid GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
    "none": lambda x: x,
}


def _other_activation(site: Site[nn.Module, str], x: Tensor) -> Tensor:
    return ACTIVATIONS[site.value](x)


def _gate_swapped(site: Site[GatedFeedForward, None], x: Tensor) -> Tensor:
    mlp = site.module
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    return mlp.down_proj(mlp.gated(mlp.act_fn(up) * gate))


def _after_the_product(site: Site[GatedFeedForward, None], x: Tensor) -> Tensor:
    mlp = site.module
    return mlp.down_proj(mlp.gated(mlp.act_fn(mlp.gate_proj(x) * mlp.up_proj(x))))


def _added(site: Site[GatedFeedForward, None], x: Tensor) -> Tensor:
    mlp = site.module
    return mlp.down_proj(mlp.gated(mlp.act_fn(mlp.gate_proj(x)) + mlp.up_proj(x)))


def _overflowing(site: Site[nn.SiLU, None], x: Tensor) -> Tensor:
    return site.right(x).masked_fill(x.float().exp().isinf(), torch.nan)


MISTAKES = (
    Mistake("another activation function ({})", (nn.SiLU, nn.ReLU, nn.GELU), _other_activation, tuple(ACTIVATIONS)),
    Mistake("the activation function on the up projection instead of the gate", GatedFeedForward, _gate_swapped),
    Mistake(
        "two steps in swapped order: the activation function after the product", GatedFeedForward, _after_the_product
    ),
    Mistake("the gate added to the up projection, in place of their product", GatedFeedForward, _added),
    Mistake("a sigmoid written as exp(x) / (1 + exp(x)), which overflows", nn.SiLU, _overflowing, overflows=True),
)
