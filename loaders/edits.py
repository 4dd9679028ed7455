"""Finds where a user has changed a module, so that no fast path and no save silently ignores the change."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from operator import attrgetter
from typing import TypeVar

import torch
from torch import Tensor, nn

from refzoo.models import ModelConfig, ModelModule

from .containers.stored import Stored
from .weights import skeleton

EDITS_LISTED = 5
Kind = TypeVar("Kind", bound=type[nn.Module])
_SAME_MATHS: dict[type[nn.Module], type[nn.Module]] = {}


def same_maths_as(plain: type[nn.Module]) -> Callable[[Kind], Kind]:
    """Declares that exactly this class, and no subclass of it, computes what `plain` does."""

    def declare(kind: Kind) -> Kind:
        _SAME_MATHS[kind] = plain
        return kind

    return declare


def plain_class(module: nn.Module) -> type[nn.Module]:
    return _SAME_MATHS.get(type(module), type(module))


def is_exactly(module: nn.Module, *kinds: type[nn.Module]) -> bool:
    """Whether the module runs the code of one of `kinds`, or code with the same maths, and nothing else."""
    return plain_class(module) in kinds and replaced_method(module) is None


def replaced_method(module: nn.Module) -> str | None:
    """A method that was replaced after its class was written, on this module or on the class."""
    kind: type = type(module)
    for name in vars(module).keys() & _method_names(kind):
        return name
    for base in kind.__mro__[: kind.__mro__.index(nn.Module)]:
        # PyTorch's own classes decorate some methods, but never `forward`.
        names = ["forward"] if base.__module__.startswith("torch.") else list(vars(base))
        for name in names:
            if name in vars(base) and not _is_written_in(base, name):
                return name
    return None


def has_shipped_forward(kind: type[nn.Module]) -> bool:
    return _is_written_in(kind, "forward")


@cache
def _method_names(kind: type) -> frozenset[str]:
    return frozenset(name for name, _ in inspect.getmembers(kind, inspect.isfunction))


def _is_written_in(kind: type, name: str) -> bool:
    value = vars(kind)[name]
    if not inspect.isfunction(value):
        return name != "forward"
    same_file = value.__globals__.get("__name__") == kind.__module__
    return name.startswith("__") or (same_file and value.__code__.co_qualname == f"{kind.__qualname__}.{name}")


def foreign_code(module: nn.Module, own_classes: frozenset[type[nn.Module]]) -> dict[str, str]:
    """The parts of `module` that run other code than that of `own_classes`, by path, each with what it runs."""
    found = {}
    for path, part in module.named_modules():
        if plain_class(part) not in own_classes:
            found[path] = f"is a {type(part).__name__}"
        elif method := replaced_method(part):
            found[path] = f"has a replaced {method}"
    return found


def classes_in(module: nn.Module) -> frozenset[type[nn.Module]]:
    return frozenset(map(type, module.modules()))


def edits(module: ModelModule) -> list[str]:
    """How the module differs from the one that its config builds, apart from its weights' values."""
    built = skeleton(module.config)
    own_classes = classes_in(built)
    if type(module).forward is type(built).forward:
        own_classes |= {type(module)}
    foreign = foreign_code(module, own_classes)
    found = [f"{path or 'the model'} {what}" for path, what in foreign.items()]
    for path, part, expected in _counterparts(module, built):
        if path and path not in foreign and plain_class(part) is not type(expected):
            found.append(f"{path} is a {type(part).__name__}")
    return found + other_settings(module)


def other_settings(module: ModelModule) -> list[str]:
    """The settings of the module's parts that are not those which its config gives them."""
    found = []
    for path, part, expected in _counterparts(module, skeleton(module.config)):
        if plain_class(part) is not type(expected):
            continue
        for name, value in vars(expected).items():
            # A stack only keeps its config for reference. RoPE reads its own on every call.
            is_reference = name == "config" and isinstance(value, ModelConfig)
            is_setting = not name.startswith("_") and name != "training" and not is_reference
            if is_setting and vars(part).get(name) != value:
                found.append(f"{path}.{name} is {vars(part).get(name)!r} where the config gives {value!r}")
    return found


def _counterparts(module: nn.Module, built: nn.Module) -> list[tuple[str, nn.Module, nn.Module]]:
    """Each path that both have, with the part of `module` and that of `built`."""
    parts = dict(module.named_modules(remove_duplicate=False))
    return [(path, parts[path], expected) for path, expected in built.named_modules() if path in parts]


@torch.no_grad()
def changed_weights(module: nn.Module, stored: Mapping[str, Stored]) -> list[str]:
    """How the module's weights differ from those in its files, which are read again one tensor at a time."""
    found = [f"{name} is new" for name, weight in module.named_parameters() if weight.numel() and name not in stored]
    for name, original in stored.items():
        if not has_weight(module, name):
            found.append(f"{name} is gone")
        elif original.is_float and not _same_values(attrgetter(name)(module), original):
            found.append(f"{name} has other values")
    return found


def _same_values(weight: Tensor, original: Stored) -> bool:
    values = original.read(weight.dtype, weight.device)
    if weight.shape != values.shape:
        return False
    if original.convert:  # Computed values, such as a sum with an adapter's update, may round differently each time.
        return torch.allclose(weight, values, rtol=1e-5, atol=1e-6)
    return torch.equal(weight, values)


def has_weight(module: nn.Module, name: str) -> bool:
    path, _, leaf = name.rpartition(".")
    try:
        owner = module.get_submodule(path)
    except AttributeError:
        return False
    # A packed weight is a property, and reading it would unpack the whole matrix.
    return isinstance(inspect.getattr_static(owner, leaf, None), property) or getattr(owner, leaf, None) is not None
