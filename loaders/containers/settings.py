"""Typed access to a config file or a GGUF's metadata, with errors that name the key."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from refzoo.ops.errors import RefzooError, require

T = TypeVar("T")
FORMAT_VERSION = 2  # of the keys that refzoo adds to the checkpoints it writes
_KINDS: dict[type, str] = {bool: "true or false", str: "text", list: "a list", dict: "an object", int: "a whole number"}


class Settings:
    """A null counts as absent. A getter with no default needs its key. It remembers which keys were asked for."""

    def __init__(self, values: object, prefix: str = "") -> None:
        if not isinstance(values, Mapping):
            raise RefzooError(f"{prefix.rstrip('.') or 'the file'} must hold a JSON object")
        self.values: dict[str, Any] = {key: value for key, value in values.items() if value is not None}
        self.nulls = values.keys() - self.values.keys()
        self.prefix = prefix
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def raw(self, key: str, default: object = None) -> Any:
        self._read.add(key)
        value = self.values.get(key, default)
        require(value is not None, f"the key {self.prefix}{key} is missing")
        return value.tolist() if isinstance(value, np.ndarray) else value

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.raw(key, default)
        if type(value) is not kind:
            raise self.wrong(key, _KINDS[kind])
        return value

    def size(self, key: str, default: int | None = None) -> int:
        value = self.raw(key, default)
        if type(value) is list and value and value.count(value[0]) == len(value):
            value = value[0]  # A GGUF may give a size for each layer.
        if type(value) not in (int, float) or not 0 < value < 2**32 or value % 1:
            raise self.wrong(key, "a positive whole number")
        return int(value)

    def sizes(self, keys: Mapping[str, str]) -> dict[str, Any]:
        """A config's fields, from a table of each one's key."""
        return {field: self.size(key) for field, key in keys.items()}

    def number(self, key: str, default: float | None = None, above: float = 0.0) -> float:
        value = self.raw(key, default)
        if type(value) not in (int, float) or not max(above, -1e38) < value < 1e38:
            raise self.wrong(key, f"a finite number above {above:g}" if above > -math.inf else "a finite number")
        return float(value)

    def numbers(self, key: str, count: int) -> tuple[float, ...]:
        """A list of positive numbers."""
        values = self.get(key, list)
        if len(values) != count or not all(type(value) in (int, float) and 0 < value < 1e38 for value in values):
            raise self.wrong(key, f"a list of {count} positive numbers")
        return tuple(map(float, values))

    def texts(self, key: str, default: list[str] | None = None) -> list[str]:
        values = self.get(key, list, default)
        if not all(type(value) is str for value in values):
            raise self.wrong(key, "a list of texts")
        return values

    def section(self, key: str) -> "Settings":
        """A nested object; empty if absent."""
        return Settings(self.raw(key, {}), f"{self.prefix}{key}.")

    def under(self, prefix: str) -> "Settings":
        """The flat keys that start with `prefix`, without it."""
        found = {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}
        self._read.update(prefix + key for key in found)
        return Settings(found, self.prefix + prefix)

    def expect(self, supported: Mapping[str, object]) -> None:
        """Refuses a key that has another value than the one we implement. A tuple offers several; None, none."""
        for key, allowed in supported.items():
            choices = allowed if isinstance(allowed, tuple) else (allowed,)
            if key in self and self.raw(key) not in choices:
                works = " or ".join("no such key" if choice is None else repr(choice) for choice in choices)
                found = reprlib.repr(self.raw(key))
                raise RefzooError(f"{self.prefix}{key} = {found} is not supported; refzoo needs {works}")

    def pass_over(self, prefixes: tuple[str, ...]) -> None:
        """Marks the keys with these prefixes as read."""
        self._read.update(key for key in self.values if key.startswith(prefixes))

    def refuse_unread(self, harmless: tuple[str, ...] = ()) -> None:
        unread = [self.prefix + key for key in self.values if key not in self._read and key not in harmless]
        require(not unread, f"refzoo does not implement {', '.join(unread[:8])}, which may change the results")

    def check_version(self) -> None:
        version = self.size("format_version", FORMAT_VERSION)
        require(version <= FORMAT_VERSION, f"written in format {version}, by a newer refzoo; upgrade refzoo")

    def wrong(self, key: str, expected: str) -> RefzooError:
        return RefzooError(f"{self.prefix}{key} must be {expected}, not {reprlib.repr(self.values.get(key))}")
