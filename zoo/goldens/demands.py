"""What a user asks of a comparison beyond its defaults: the tensors that must be there, and limits of their own."""

from collections.abc import Collection, Mapping, Sequence

from refzoo.ops.errors import blame

from ..arguments import require_number
from ..hooks import Patterns, select
from .runs import split_key

Tolerance = float | Mapping[str, float]


def required_names(patterns: Patterns | None, order: Sequence[str]) -> list[str]:
    """The keys that match, and the passes, such as "step.0", of which any one tensor will do."""
    if patterns is None or patterns in ([], ()):
        return []
    passes = dict.fromkeys(prefix.removesuffix(".") for prefix, _ in map(split_key, order) if prefix)
    with blame("require"):
        return select([*order, *passes], patterns)


def missing_names(required: Sequence[str], compared: Collection[str]) -> list[str]:
    passes = {prefix.removesuffix(".") for prefix, _ in map(split_key, compared)}
    return [name for name in required if name not in compared and name not in passes]


def tolerances(given: Tolerance | None, order: Sequence[str], must_match: bool = True) -> dict[str, float]:
    """The limit for each key that a pattern matches, in any pass. Of two patterns, the later one wins."""
    if given is None:
        return {}
    by_pattern = given if isinstance(given, Mapping) else {"**": given}
    paths = {path for _, path in map(split_key, order)}
    limits: dict[str, float] = {}
    for pattern, value in by_pattern.items():
        limit = float(require_number(f"the tolerance for {pattern!r}", value))
        with blame("tolerance"):
            matches = set(select([*order, *paths] if must_match else [*order, *paths, pattern], pattern))
        limits |= {key: limit for key in order if key in matches or split_key(key)[1] in matches}
    return limits
