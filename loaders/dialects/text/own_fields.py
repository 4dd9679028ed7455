"""The fields that a family's config has beyond those of `models/decoder.py`, each under one key of a file."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any, get_type_hints

from refzoo.loaders.containers.settings import Settings
from refzoo.models import DecoderConfig
from refzoo.models.decoder import ExpertsConfig, WindowedConfig
from refzoo.ops.errors import require


def own_field_names(kind: type[DecoderConfig]) -> list[str]:
    bases = [base for base in (DecoderConfig, WindowedConfig, ExpertsConfig) if issubclass(kind, base)]
    shared = {field.name for base in bases for field in fields(base)}
    return [field.name for field in fields(kind) if field.name not in shared]


def except_own(values: Mapping[str, object], kind: type[DecoderConfig], keys: Mapping[str, str]) -> dict[str, object]:
    """`values` without the keys of the family's own fields, to which the shared checks do not apply."""
    own = {keys.get(name, name) for name in own_field_names(kind)}
    return {key: value for key, value in values.items() if key not in own}


def read_own_fields(kind: type[DecoderConfig], settings: Settings, keys: Mapping[str, str]) -> dict[str, Any]:
    """`keys` gives a field's key where that is not its name. A field with a default may be absent."""
    found: dict[str, Any] = {}
    hints = get_type_hints(kind)
    for field in fields(kind):
        key = keys.get(field.name, field.name)
        hint = hints[field.name]
        if field.name not in own_field_names(kind):
            continue
        if key in settings.nulls and hint in (int | None, float | None):
            found[field.name] = None
        elif key not in settings and field.default is not MISSING:
            continue
        elif hint in (int, int | None):
            # A field that has a size by default must have one. Any other may be 0.
            is_size = type(field.default) is int and field.default > 0
            found[field.name] = settings.size(key) if is_size else settings.get(key, int)
        elif hint in (float, float | None):
            found[field.name] = settings.number(key, above=-math.inf)
        elif hint in (bool, str):
            found[field.name] = settings.get(key, hint)
        else:
            found[field.name] = tuple(settings.get(key, list))
    return found


def own_field_keys(config: DecoderConfig, keys: Mapping[str, str]) -> dict[str, Any]:
    """For a GGUF, which has no null. A field that is None is left out, and so is read as its default."""
    found = {}
    for field in fields(config):
        value = getattr(config, field.name)
        if value is None:
            require(field.default is None, f"a GGUF cannot say that {field.name} is None; save a folder")
        elif field.name in own_field_names(type(config)):
            found[keys.get(field.name, field.name)] = value
    return found
