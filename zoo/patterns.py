"""Choosing modules by patterns of their paths, such as `model.layers.*.mlp`."""

import re
from collections.abc import Iterable

from torch import nn

from refzoo.ops.errors import require

Patterns = str | Iterable[str]
OWN_MODULES = "to tell the places apart, put a copy.deepcopy of it at each"


def select(paths: Iterable[str], *patterns: Patterns) -> list[str]:
    """The paths that match. `*` stays within one part of a path; `**`, or a `*` at the start, spans several."""
    paths = list(paths)
    chosen: set[str] = set()
    for pattern in flattened(patterns):
        matches = list(filter(_as_regex(pattern).fullmatch, paths))
        require(matches, f"the pattern {pattern!r} matches nothing")
        chosen.update(matches)
    return [path for path in paths if path in chosen]


def flattened(patterns: Iterable[Patterns]) -> list[str]:
    flat: list[str] = []
    for given in patterns:
        flat += [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    are_texts = all(isinstance(pattern, str) for pattern in flat)
    require(flat and are_texts, "give at least one pattern, such as 'model.layers.*.mlp'")
    return flat


def _as_regex(pattern: str) -> re.Pattern[str]:
    between_spans = re.split(r"^\*+|\*\*+", pattern)
    pieces = [re.escape(piece).replace(r"\*", "[^.]*").replace(r"\?", "[^.]") for piece in between_spans]
    return re.compile(".*".join(pieces))


def callable_modules(root: nn.Module, every_path: bool = False) -> dict[str, nn.Module]:
    """By path. A module that is registered at several paths is listed at its first, unless `every_path` is set."""
    require(isinstance(root, nn.Module), f"expected a torch module, such as model.module, not {type(root).__name__}")
    parts = root.named_modules(remove_duplicate=not every_path)
    return {path: module for path, module in parts if path and type(module) is not nn.ModuleList}
