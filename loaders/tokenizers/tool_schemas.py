"""The JSON schema of a Python function, from its type hints and Google-style docstring, as transformers makes it."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from refzoo.ops.errors import RefzooError, blame, require

Schema = dict[str, Any]
SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}
CONTAINERS = {list: "array", tuple: "array", dict: "object"}
HEADING = re.compile(r"(Args|Returns|Raises):")
ARGUMENT = re.compile(r"(?P<indent>\s*)(?P<name>\w+)\s*(\([^()]*\))?:(?P<text>.*)")
CHOICES = re.compile(r"\(choices:(.*)\)$", re.IGNORECASE)


def function_schema(function: Callable[..., object]) -> Schema:
    with blame(f"the tool {function.__name__}"):
        docstring = inspect.getdoc(function) or ""
        require(docstring.strip(), "it needs a docstring, which tells the model what it does")
        summary, *rest = HEADING.split(docstring)
        sections = dict(zip(rest[::2], rest[1::2], strict=True))
        try:
            hints = get_type_hints(function)
        except (NameError, TypeError) as error:
            raise RefzooError(f"its type hints cannot be read ({error})") from None

        described: Schema = {
            "name": function.__name__,
            "description": summary.strip(),
            "parameters": _parameters(function, hints, _argument_texts(sections.get("Args", ""))),
        }
        with suppress(KeyError, RefzooError):  # The model never writes a result, so its type need not have a schema.
            described["return"] = _type_schema(hints["return"])
            if sections.get("Returns", "").startswith("\n"):
                described["return"]["description"] = sections["Returns"].strip()
        return {"type": "function", "function": described}


def _parameters(function: Callable[..., object], hints: dict[str, object], texts: dict[str, str]) -> Schema:
    properties = {}
    required = []
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if position == 0 and name in ("self", "cls") and name not in hints:
            continue
        with blame(f"its argument {name}"):
            require(name in hints, "it needs a type hint")
            require(name in texts, "it needs a line under `Args:` in the docstring")
            properties[name] = _type_schema(hints[name]) | _description(texts[name])
        if parameter.default is parameter.empty:
            required.append(name)
    schema: Schema = {"type": "object", "properties": properties}
    if required:
        schema["required"] = required
    return schema


def _argument_texts(section: str) -> dict[str, str]:
    """Each argument's description. A line that is indented further, or names no argument, continues the last one."""
    texts: dict[str, str] = {}
    name = None
    indent = 0
    for line in filter(str.strip, section.splitlines()):
        start = ARGUMENT.fullmatch(line)
        if start and (name is None or len(start["indent"]) <= indent):
            name = start["name"]
            indent = len(start["indent"])
            texts[name] = start["text"].strip()
        elif name:
            texts[name] = f"{texts[name]} {line.strip()}".strip()
    return texts


def _description(text: str) -> Schema:
    """A text may end with the allowed values, as in `The unit (choices: ["cm", "in"])`."""
    found = CHOICES.search(text)
    if not found:
        return {"description": text}
    try:
        choices = [choice.strip() if isinstance(choice, str) else choice for choice in json.loads(found[1])]
    except (TypeError, ValueError):
        raise RefzooError(f"its choices must be a JSON list, not {found[1].strip()}") from None
    return {"enum": choices, "description": text[: found.start()].strip()}


def _type_schema(hint: object) -> Schema:
    origin = get_origin(hint) or hint
    arguments = get_args(hint)
    if hint is Any:
        return {}
    if origin in (Union, UnionType):
        return _union_schema(arguments)
    if origin is Literal:
        return _enum_schema(arguments)
    if isinstance(hint, type) and issubclass(hint, Enum):
        return _enum_schema([member.value for member in hint])
    if isinstance(origin, type) and not arguments and origin in SCALARS | CONTAINERS:
        return {"type": (SCALARS | CONTAINERS)[origin]}
    if origin is list:
        return {"type": "array", "items": _type_schema(arguments[0])}
    if origin is tuple and len(arguments) > 1 and ... not in arguments:
        return {"type": "array", "prefixItems": [_type_schema(argument) for argument in arguments]}
    if origin is dict and len(arguments) == 2:
        return {"type": "object", "additionalProperties": _type_schema(arguments[1])}
    raise RefzooError(f"the type {hint} has no JSON schema; use a plainer type, or give the tool's schema as a dict")


def _union_schema(members: Sequence[object]) -> Schema:
    schemas = [_type_schema(member) for member in members if member is not NoneType]
    if len(schemas) == 1:
        union = schemas[0]
    elif all(list(schema) == ["type"] for schema in schemas):
        union = {"type": _one_or_all(sorted({schema["type"] for schema in schemas}))}
    else:
        union = {"anyOf": schemas}
    return union | {"nullable": True} if NoneType in members else union


def _enum_schema(values: Sequence[object]) -> Schema:
    plain = all(type(value) in SCALARS for value in values)
    require(values and plain, "its values must be strings, numbers, booleans or None")
    names = dict.fromkeys(SCALARS[type(value)] for value in values)
    return {"type": _one_or_all(list(names)), "enum": list(values)}


def _one_or_all(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names
