"""Whether anyone is looking at a module. PyTorch has no public way to ask."""

from collections.abc import Iterable

from torch import nn


def is_watched(modules: Iterable[nn.Module]) -> bool:
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def hook_ids(modules: Iterable[nn.Module]) -> frozenset[int]:
    """PyTorch gives each hook a number of its own."""
    return frozenset(key for module in modules for key in (*module._forward_hooks, *module._forward_pre_hooks))


def all_are_watched() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)
