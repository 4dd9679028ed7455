"""What the user requires of a comparison, and what a pass leaves unproved."""

import math
import re
from collections.abc import Collection, Mapping, Sequence

from refzoo.arguments import require_number
from refzoo.goldens.record.inputs import STEPS
from refzoo.goldens.record.keys import split_key
from refzoo.goldens.record.stored_golden import Golden
from refzoo.ops.errors import blame
from refzoo.patterns import Patterns, select

from .verdicts import Line

WEAK = 0.1  # as a share of a tensor's size that its limit allows it to be off by
WEAK_WITHOUT_BLOCKS = 0.03  # One layer's mistake is a small part of what all the layers give.
ANY_BLOCK = re.compile(r"(.*layers\.)\d+")
Tolerance = float | Mapping[str, float]


def gaps_in(golden: Golden, compared: Collection[str], is_replay: bool, extent: str) -> list[str]:
    """Phrases for the first line of a report."""
    order = golden.about.order
    logits_path = golden.about.run_class.logits_path
    results = {logits_path, split_key(order[-1])[1]}
    gaps = []
    if not any(split_key(key)[1] in results for key in compared):
        gaps.append(f"without {logits_path if logits_path in order else order[-1]}")
    steps = {STEPS.number(key) for key in order} - {None}
    seen = {STEPS.number(key) for key in compared} - {None}
    if len(seen) < len(steps) and not extent:
        gaps.append(f"with {len(seen)} of the {len(steps)} cached steps" if seen else "without the cached steps")
    if extent:
        gaps.append(f"only up to {extent}")
    if not is_replay:
        gaps.append("end to end, with no replay")
    return gaps


def weakness_of(lines: Sequence[Line], golden: Golden, is_reply: bool) -> str | None:
    """How wide the widest limit is, and what to save, if that limit could hide a real mistake."""
    if not lines:
        return None
    widest = max(lines, key=lambda line: line["limit"])
    share = math.sqrt(widest["limit"])
    has_blocks = any(ANY_BLOCK.fullmatch(line["name"]) for line in lines)
    if is_reply and all(line["shape"] == [1] for line in lines):
        return "a few tokens agree with most mistakes; ask for log-probabilities, or save tensors"
    if share <= (WEAK if has_blocks else WEAK_WITHOUT_BLOCKS):
        return None
    blocks = (found[1] for key in golden.about.order if (found := ANY_BLOCK.fullmatch(key)))
    advice = f"save {next(blocks, 'model.layers.')}* too"
    if is_reply:
        advice = "tensors would show more"
    elif has_blocks:
        advice = "save the tensors inside the blocks too, or run the port in float32"
    return f"{widest['name']} may be off by {share:.0%}; {advice}"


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


def by_pattern(given: Tolerance | None) -> Mapping[str, float]:
    if given is None:
        return {}
    return given if isinstance(given, Mapping) else {"**": given}


def tolerances(given: Tolerance | None, order: Sequence[str], must_match: bool = True) -> dict[str, float]:
    """The limit for each key that a pattern matches, in any pass. Of two patterns, the later one wins."""
    paths = {path for _, path in map(split_key, order)}
    limits: dict[str, float] = {}
    for pattern, value in by_pattern(given).items():
        limit = float(require_number(f"the tolerance for {pattern!r}", value))
        with blame("tolerance"):
            matches = set(select([*order, *paths] if must_match else [*order, *paths, pattern], pattern))
        limits |= {key: limit for key in order if key in matches or split_key(key)[1] in matches}
    return limits
