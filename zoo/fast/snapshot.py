"""Tells, in a fraction of a decode step, whether anything about a model has changed but its weights' values."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain
from operator import is_

from torch import Tensor, nn

from refzoo.ops.experts import ExpertList

MODEL_CODE = ("refzoo.ops.", "refzoo.models.", "torch.nn.functional")


def parts_of(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, but without the experts. A model has thousands, so each is looked at when it is chosen."""
    yield path, module
    if type(module) is not ExpertList:
        for name, child in module.named_children():
            yield from parts_of(child, f"{path}.{name}" if path else name)


class _Views:
    """Live views of some dictionaries, and the values that they showed at first."""

    def __init__(self) -> None:
        self._views: list[Iterable[object]] = []
        self._values: list[object] = []
        self._empty: list[Sized] = []  # Most are, and that is far quicker to check.

    def _add(self, dictionary: Mapping[str, object] | Mapping[int, object]) -> None:
        if dictionary:
            self._views.append(dictionary.values())
            self._values += dictionary.values()
        else:
            self._empty.append(dictionary)

    def holds(self) -> bool:
        if any(self._empty):
            return False
        values = list(chain.from_iterable(self._views))
        return len(values) == len(self._values) and all(map(is_, values, self._values))


class CodeSnapshot(_Views):
    """The functions and classes in the models' files, and the methods of the classes that it is told to watch."""

    def __init__(self) -> None:
        super().__init__()
        self._classes: set[type] = set()
        for name, file in list(sys.modules.items()):
            if name.startswith(MODEL_CODE):
                self._add(vars(file))
                self._watch_each(filter(inspect.isclass, vars(file).values()))

    def watch(self, kind: type) -> None:
        self._watch_each(kind.__mro__)

    def _watch_each(self, classes: Iterable[type]) -> None:
        for kind in set(classes) - self._classes:
            self._classes.add(kind)
            getattr(kind, "__annotations__", None)  # Its first reading adds an entry, which would look like an edit.
            self._add(vars(kind))


class Snapshot(_Views):
    """The classes, settings, children, hooks and weights of the parts of `root`, and their code.

    With `shared_code`, watching the code is left to the snapshot that this belongs to.
    """

    def __init__(self, root: nn.Module, shared_code: CodeSnapshot | None = None) -> None:
        super().__init__()
        self.code = shared_code or CodeSnapshot()
        self._watches_code = shared_code is None
        self._modules = [module for _, module in parts_of(root)]
        self._classes = list(map(type, self._modules))
        for kind in set(self._classes):
            self.code.watch(kind)
        for module in self._modules:
            held = (vars(module), module._modules, module._parameters, module._forward_hooks, module._forward_pre_hooks)
            for dictionary in held:
                self._add(dictionary)
        # `weight.data = …` gives the same parameter other memory, and `share_memory()` moves the memory itself.
        weights = (weight for module in self._modules for weight in module._parameters.values())
        self._weights = [weight for weight in weights if weight is not None and weight.numel()]
        self._memory = [weight.detach() for weight in self._weights]
        self._addresses = list(map(Tensor.data_ptr, self._weights))

    def holds(self) -> bool:
        return (
            super().holds()
            and (not self._watches_code or self.code.holds())
            and list(map(type, self._modules)) == self._classes
            and list(map(Tensor.data_ptr, self._weights)) == self._addresses
            and all(map(Tensor.is_set_to, self._weights, self._memory))
        )
