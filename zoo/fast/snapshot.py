"""Tells, in a fraction of a decode step, whether anything about a model has changed but its weights' values."""

import inspect
import sys
from collections.abc import Iterable
from itertools import chain
from operator import is_

from torch import Tensor, nn

MODEL_CODE = ("refzoo.ops.", "refzoo.models.", "torch.nn.functional")


class Snapshot:
    def __init__(self, root: nn.Module) -> None:
        self._modules = list(root.modules())
        self._classes = list(map(type, self._modules))
        files = [file for name, file in list(sys.modules.items()) if name.startswith(MODEL_CODE)]
        classes = {base for kind in self._classes for base in kind.__mro__}
        classes.update(value for file in files for value in vars(file).values() if inspect.isclass(value))
        # These views are live: they show later settings, children, weights, hooks, functions and methods.
        self._views: list[Iterable[object]] = [vars(holder).values() for holder in (*files, *classes)]
        for module in self._modules:
            held = (vars(module), module._modules, module._parameters, module._forward_hooks, module._forward_pre_hooks)
            self._views += [values.values() for values in held]
        self._values = list(chain.from_iterable(self._views))
        # `weight.data = …` gives the same parameter other memory, and `share_memory()` moves the memory itself.
        self._weights = list(root.parameters())
        self._memory = [weight.detach() for weight in self._weights]
        self._addresses = list(map(Tensor.data_ptr, self._weights))

    def holds(self) -> bool:
        values = list(chain.from_iterable(self._views))
        return (
            len(values) == len(self._values)
            and all(map(is_, values, self._values))
            and list(map(type, self._modules)) == self._classes
            and list(map(Tensor.data_ptr, self._weights)) == self._addresses
            and all(map(Tensor.is_set_to, self._weights, self._memory))
        )
