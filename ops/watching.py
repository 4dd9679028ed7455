"""Whether anyone is looking at a module. PyTorch has no public way to ask."""

from collections.abc import Iterable

from torch import nn


def is_watched(modules: Iterable[nn.Module]) -> bool:
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def all_are_watched() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)
