"""Whether a module has hooks. PyTorch has no public way to ask."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

from torch import nn


@dataclass(eq=False)
class ThreadHook:
    """A hook that acts only in the thread that made it, since other threads may be using the same module."""

    hook: Callable[..., object]
    thread: int = field(default_factory=get_ident)

    def __call__(self, *arguments: object) -> Any:
        return self.hook(*arguments) if self.thread == get_ident() else None


def is_watched(modules: Iterable[nn.Module]) -> bool:
    """Whether any of the modules has a hook, from any thread."""
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def hook_ids(modules: Iterable[nn.Module]) -> list[int]:
    """PyTorch's numbers for the hooks that act in this thread."""
    hooks = [pair for part in modules for pair in (*part._forward_hooks.items(), *part._forward_pre_hooks.items())]
    return [number for number, hook in hooks if not isinstance(hook, ThreadHook) or hook.thread == get_ident()]


def all_are_watched() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)
