"""The source files that the fused step reimplements, each with a digest of the code that it was written against.

After an edit to the code of one of them, refzoo falls back to the plain modules and a test fails. Comments, docstrings
and formatting do not count. Bring this folder in line with the edit, and only then update the table:

    python -m refzoo.fast.fused.restated
"""

import ast
import hashlib
import importlib
import inspect
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from operator import attrgetter
from pathlib import Path
from types import CodeType, ModuleType

import torch

DIGESTS = {
    "refzoo.models.cohere_asr": "d67c0fac5c9ecbe9",
    "refzoo.models.decoder": "ced924023f7fa49b",
    "refzoo.models.llama": "6b4fbdef088ef683",
    "refzoo.models.mistral": "8f6c68032549375e",
    "refzoo.models.parts": "fa9e93393cf563b6",
    "refzoo.models.qwen2": "4211a541c627a380",
    "refzoo.models.qwen3": "011c3191024d1f7f",
    "refzoo.models.qwen3_5": "921d2d2be7b9902d",
    "refzoo.models.qwen3_5_moe": "f524ad4afafb5db3",
    "refzoo.models.qwen3_moe": "3447de2ef3c25ab7",
    "refzoo.ops.attention": "ec4a990c97053aef",
    "refzoo.ops.cache": "d0eb8fdcfa06f717",
    "refzoo.ops.causal_convolution": "f525a95f0d6ab0fc",
    "refzoo.ops.delta_net": "df967f2be07e43ac",
    "refzoo.ops.delta_rule": "44c451077d6c575d",
    "refzoo.ops.devices": "37ad0f8fcc3367ec",
    "refzoo.ops.experts": "714f3662ea534898",
    "refzoo.ops.feed_forward": "50c775334f79470e",
    "refzoo.ops.norms": "c934b33443dba246",
    "refzoo.ops.placement": "80bb3dcca789599c",
    "refzoo.ops.rope": "1d8d4fe28c3e1cb8",
    "refzoo.ops.states": "4241c5b2a4552f94",
}
# Every fused model runs code from these files.
SHARED = {f"refzoo.ops.{name}" for name in ("attention", "cache", "devices", "placement", "states")}
LIBRARIES = {"torch": torch, "F": torch.nn.functional}  # under the names that the sources give them


def source_of(module_name: str) -> str:
    """The text of the module's file, or an empty string if it was installed without its source."""
    path = Path(importlib.import_module(module_name).__file__ or "")
    return path.read_text(encoding="utf-8") if path.suffix == ".py" and path.is_file() else ""


@cache
def digest_of(source: str) -> str:
    return hashlib.sha256(ascii(_outline(ast.parse(source))).encode()).hexdigest()[:16]


def _outline(node: object) -> object:
    """A syntax tree without its docstrings. Empty fields are left out, since each Python version adds some."""
    if isinstance(node, list):
        return [_outline(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.AST):
        fields = {name: _outline(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
        return type(node).__name__, fields
    return node


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def sources_of(kind: type) -> set[str]:
    """The files of refzoo whose code runs with the class `kind`."""
    return SHARED | {base.__module__ for base in kind.__mro__ if base.__module__.startswith("refzoo.")}


def change_in(module_name: str) -> str | None:
    """How a file's code, on disk or in memory, differs from the code that the fused step reimplements."""
    source = source_of(module_name)
    if digest_of(source) != DIGESTS.get(module_name):
        return "which has been edited"
    patched = next(_patched_names(importlib.import_module(module_name), source), None)
    return patched and f"in which {patched} has been replaced"


def _patched_names(module: ModuleType, source: str) -> Iterator[str]:
    """What `module` defines, imports or calls in PyTorch, and is not what its source says."""
    for code in _functions(source):
        found = attrgetter(code.co_qualname)(module)
        function = found.fget if isinstance(found, property) else found
        if getattr(function, "__code__", None) != code:
            yield code.co_qualname
    for node in _imports_and_calls(source):
        match node:
            case ast.ImportFrom(module=path, names=names, level=level):
                home = importlib.import_module(resolve_name("." * level + (path or ""), module.__package__))
                for alias in names:
                    if getattr(module, alias.asname or alias.name, None) is not getattr(home, alias.name):
                        yield alias.name
            case ast.Call(func=ast.Attribute(value=ast.Name(id=library), attr=name)) if library in LIBRARIES:
                if not _is_from_torch(getattr(LIBRARIES[library], name)):
                    yield f"{library}.{name}"


@cache
def _imports_and_calls(source: str) -> list[ast.AST]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom | ast.Call)]


@cache
def _functions(source: str) -> list[CodeType]:
    """With the methods. A nested function, or one that the compiler adds, is a part of the code around it."""
    scopes = [compile(source, "", "exec", dont_inherit=True)]
    for scope in scopes:
        scopes += [code for code in scope.co_consts if isinstance(code, CodeType)]
    functions = [code for code in scopes if code.co_flags & inspect.CO_NEWLOCALS]
    return [code for code in functions if "<" not in code.co_qualname and code.co_name != "__annotate__"]


def _is_from_torch(value: object) -> bool:
    if inspect.isfunction(value):
        return str(value.__globals__.get("__name__")).partition(".")[0] == "torch"
    return inspect.isbuiltin(value) or inspect.isclass(value)


if __name__ == "__main__":
    text = Path(__file__).read_text(encoding="utf-8")
    for name, old in DIGESTS.items():
        text = text.replace(f'"{name}": "{old}"', f'"{name}": "{digest_of(source_of(name))}"')
    Path(__file__).write_text(text, encoding="utf-8")
