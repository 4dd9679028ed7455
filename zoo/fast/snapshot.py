"""Tells, in a fraction of a decode step, whether anything about a model has changed but its weights' values."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn

from refzoo.ops.experts import ExpertList

MODEL_CODE = ("refzoo.ops.", "refzoo.models.", "torch.nn.functional")


def parts_of(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, but without the experts. A model has thousands, so each is looked at when it is chosen."""
    yield path, module
    if type(module) is not ExpertList:
        for name, child in module.named_children():
            yield from parts_of(child, f"{path}.{name}" if path else name)


def namespaces_of(kinds: Iterable[type], is_whole: bool = True) -> list[Mapping[Any, object]]:
    """Where the code of modules of these classes is looked up."""
    classes = {base for kind in kinds for base in kind.__mro__} - {nn.Module, object}
    spaces: list[Mapping[Any, object]] = []
    if is_whole:
        spaces += [vars(file) for name, file in list(sys.modules.items()) if name.startswith(MODEL_CODE)]
        classes |= {nn.Module, *(value for file in spaces for value in file.values() if inspect.isclass(value))}
    for kind in classes:
        getattr(kind, "__annotations__", None)  # Its first reading adds an entry, which would look like an edit.
        spaces.append(vars(kind))
    return spaces


class Snapshot:
    """The classes, settings, children, hooks and weights of the parts of `root`.

    That of a whole model also watches the code that all parts share: the models' files, and `nn.Module`. A deep
    one also watches each expert, the buffers, and settings that are kept in a dict.
    """

    def __init__(self, root: nn.Module, is_whole: bool = True, is_deep: bool = False) -> None:
        self._modules = list(root.modules()) if is_deep else [module for _, module in parts_of(root)]
        self._classes = list(map(type, self._modules))
        watched = namespaces_of(self._classes, is_whole)
        for part in self._modules:
            watched += [vars(part), part._forward_hooks, part._forward_pre_hooks]
            if is_deep:
                watched += [value for value in vars(part).values() if type(value) is dict]
            else:
                watched += [part._modules, part._parameters]
        self._empty = [entries for entries in watched if not entries]  # Most are, which is far quicker to check.
        self._views = [entries.values() for entries in watched if entries]  # They follow any change.
        self._values = list(chain.from_iterable(self._views))

        # `weight.data = …` gives the same parameter other memory, and `share_memory()` moves the memory itself.
        weights = (weight for module in self._modules for weight in module._parameters.values())
        self._weights = [weight for weight in weights if weight is not None and weight.numel()]
        self._memory = [weight.detach() for weight in self._weights]
        self._addresses = list(map(Tensor.data_ptr, self._weights))

    def holds(self) -> bool:
        values = list(chain.from_iterable(self._views))
        return (
            not any(self._empty)
            and len(values) == len(self._values)
            and all(map(is_, values, self._values))
            and list(map(type, self._modules)) == self._classes
            and list(map(Tensor.data_ptr, self._weights)) == self._addresses
            and all(map(Tensor.is_set_to, self._weights, self._memory))
        )
