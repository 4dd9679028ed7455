"""The fields that a family's config has beyond `DecoderConfig`'s, each under one key of a file."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from refzoo.models import DecoderConfig

from ..containers.settings import Settings

SHARED = {field.name for field in fields(DecoderConfig)}


def read_own_fields(kind: type[DecoderConfig], settings: Settings, keys: Mapping[str, str]) -> dict[str, Any]:
    """`keys` has those that differ from their fields' names. A field with a default may be absent."""
    found: dict[str, Any] = {}
    for field in fields(kind):
        key = keys.get(field.name, field.name)
        if field.name in SHARED or (key not in settings and field.default is not MISSING):
            continue
        if field.type in (int, int | None):
            found[field.name] = settings.size(key)
        elif field.type in (float, float | None):
            found[field.name] = settings.number(key, above=-math.inf)
        elif field.type is bool:
            found[field.name] = settings.get(key, bool)
        elif field.type is str:
            found[field.name] = settings.get(key, str)
        else:
            found[field.name] = tuple(settings.get(key, list))
    return found


def own_field_keys(config: DecoderConfig, keys: Mapping[str, str]) -> dict[str, Any]:
    return {keys.get(name, name): value for name, value in vars(config).items() if name not in SHARED}
