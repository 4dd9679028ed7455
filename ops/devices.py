"""A model's parts may lie on several devices. Each computes where it lies, and its caller brings the input there."""

import torch
from torch import Tensor, nn


def device_of(module: nn.Module) -> torch.device | None:
    """None for a module that holds no weights. Those of a module that accelerate has offloaded are on "meta"."""
    first = next(module.parameters(), None)
    return None if first is None or first.is_meta else first.device


def brought_to(module: nn.Module, x: Tensor) -> Tensor:
    """`x` on the module's device. Where it is there already, nothing is copied."""
    return x.to(device_of(module) or x.device)


def run_where_it_lies(module: nn.Module, x: Tensor, *others: Tensor) -> Tensor:
    """`module(x, *others)` on the module's device, with the result back on that of `x`."""
    device = device_of(module) or x.device
    return module(x.to(device), *[other.to(device) for other in others]).to(x.device)
