"""Choosing cases by patterns of their names."""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase

from refzoo.data.records import require_utf8, text_lines
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.ops.errors import RefzooError, blame
from refzoo.patterns import Patterns, flattened

from .stored_suite import Case


def matching(cases: Sequence[Case], patterns: Patterns) -> set[str]:
    """The names of the cases. A pattern matches a whole name, or the part before or after its slash."""
    chosen: set[str] = set()
    for pattern in flattened([patterns]):
        matches = {case.name for case in cases if any(fnmatchcase(name, pattern) for name in _spellings(case))}
        if not matches:
            close = difflib.get_close_matches(pattern, {name for case in cases for name in _spellings(case)}, n=3)
            hint = f"; close to it: {', '.join(close)}" if close else ""
            raise RefzooError(f"the pattern {pattern!r:.100} matches no case{hint}")
        chosen |= matches
    return chosen


def _spellings(case: Case) -> list[str]:
    return [case.name, *case.name.split("/")]


def listed_in(file: Source, cases: Sequence[Case]) -> set[str]:
    """The file has a pattern on each line, and comments after #."""
    path = user_path(file)
    names: set[str] = set()
    for number, line in enumerate(text_lines(path), 1):
        if pattern := line.partition("#")[0].strip():
            with blame(f"{path}, line {number}"):
                names |= matching(cases, require_utf8(pattern))
    return names
