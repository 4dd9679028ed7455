"""Whether the code that is loaded from a source file is still the code in that file."""

import ast
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from types import CodeType, ModuleType
from typing import NamedTuple

import torch
from torch.nn import functional as F

LIBRARIES = {"torch": torch, "F": F}  # under the names that the sources give them


class Statements(NamedTuple):
    """What a source file says that its names stand for."""

    functions: dict[str, CodeType]  # by qualified name, so with the methods
    imports: dict[str, tuple[str, str]]  # a name, to the module that it comes from and its name there
    library_calls: set[tuple[str, str]]  # such as ("F", "silu")


def patched_name(module: ModuleType, source: str) -> str | None:
    """A function that `module` defines, imports or calls in PyTorch, and that has been replaced."""
    said = _read(source, module.__package__ or "")
    for name, code in said.functions.items():
        if _code_of(_look_up(module, name)) != code:
            return name
    for name, (home, original) in said.imports.items():
        if _look_up(module, name) is not _look_up(sys.modules[home], original):
            return name
    for library, name in said.library_calls:
        if not _is_from_torch(getattr(LIBRARIES[library], name)):
            return f"{library}.{name}"
    return None


@cache
def _read(source: str, package: str) -> Statements:
    tree = ast.parse(source)
    said = Statements(dict(_functions(compile(tree, "", "exec", dont_inherit=True))), {}, set())
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(module=home, names=names, level=level):
                home = resolve_name("." * level + (home or ""), package)
                said.imports.update({name.asname or name.name: (home, name.name) for name in names})
            case ast.Call(func=ast.Attribute(value=ast.Name(id=library), attr=name)) if library in LIBRARIES:
                said.library_calls.add((library, name))
    return said


def _functions(scope: CodeType) -> Iterator[tuple[str, CodeType]]:
    """Those of a file or a class's body. Nested ones are part of the code around them."""
    for code in scope.co_consts:
        # The compiler's own helpers, such as those for annotations, have names in <> or two underscores.
        if not isinstance(code, CodeType) or code.co_name.startswith(("<", "__annotate")):
            continue
        if code.co_flags & inspect.CO_NEWLOCALS:
            yield code.co_qualname, code
        else:
            yield from _functions(code)


def _look_up(module: ModuleType, qualified_name: str) -> object:
    found: object = module
    for name in qualified_name.split("."):
        found = vars(found).get(name) if isinstance(found, ModuleType | type) else None
    return found


def _code_of(value: object) -> CodeType | None:
    if isinstance(value, property):
        value = value.fget
    elif isinstance(value, classmethod | staticmethod):
        value = value.__func__
    return value.__code__ if inspect.isfunction(value) else None


def _is_from_torch(value: object) -> bool:
    if inspect.isfunction(value):
        return str(value.__globals__.get("__name__")).partition(".")[0] == "torch"
    return inspect.isbuiltin(value) or inspect.isclass(value)
