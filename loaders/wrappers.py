"""Finds the model inside the wrappers that PyTorch puts around a module to compile, spread or checkpoint it."""

from collections.abc import Callable
from typing import TypeVar, cast

from torch import nn

Wrapped = TypeVar("Wrapped", bound=nn.Module)  # A wrapper passes for the module inside it.

# Each wrapper's class, and the child that it wraps. They are named, since importing the compiler takes a second.
WRAPPERS = {
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": "_checkpoint_wrapped_module",
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    "torch.optim.swa_utils.AveragedModel": "module",
}


def unwrapped(module: Wrapped) -> Wrapped:
    """The module inside any wrappers around it. Its own blocks may still be wrapped."""
    if next(module.parameters(recurse=False), None) is not None:
        return module  # A subclass with weights of its own is more than a wrapper.
    children = dict(module.named_children())
    for kind in type(module).__mro__:
        child = WRAPPERS.get(f"{kind.__module__}.{kind.__qualname__}")
        if child is not None and children.keys() == {child}:
            return cast(Wrapped, unwrapped(children[child]))
    return module


def unwrapped_tree(module: nn.Module) -> nn.Module:
    """A view with no wrapper at any depth, and so with the plain names. It shares the weights, and changes nothing."""
    return with_children(unwrapped(module), unwrapped_tree)


def with_children(module: nn.Module, change: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """A twin whose children have been through `change`, or the module itself if that changed none."""
    children = {name: None if child is None else change(child) for name, child in module._modules.items()}
    return module if children == module._modules else twin(module, _modules=children)


def twin(module: nn.Module, **changes: object) -> nn.Module:
    """A module that shares every attribute but these."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **changes)
    return copy
