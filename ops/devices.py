"""A model's parts may be on several devices. Each computes on its own, and its caller moves the input there."""

import torch
from torch import Tensor, nn

from .norms import at_least_float32


def device_of(module: nn.Module) -> torch.device | None:
    """None for a module that holds no weights. Those of a module that accelerate has offloaded are on "meta"."""
    first = next(module.parameters(), None)
    return None if first is None or first.is_meta else first.device


def moved(x: Tensor, device: torch.device) -> Tensor:
    """Autocast holds for one kind of device, so what it has narrowed is widened for another."""
    if device.type != x.device.type and x.is_floating_point() and torch.is_autocast_enabled(x.device.type):
        x = x.to(at_least_float32(x.dtype))
    return x.to(device)


def brought_to(module: nn.Module, x: Tensor) -> Tensor:
    """`x` on the module's device. Where it is there already, nothing is copied."""
    return moved(x, device_of(module) or x.device)


def run_where_it_lies(module: nn.Module, x: Tensor, *others: Tensor) -> Tensor:
    """`module(x, *others)` on the module's device, with the result back on that of `x`."""
    return moved(module(*[brought_to(module, given) for given in (x, *others)]), x.device)
