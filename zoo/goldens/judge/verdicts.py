"""The limit for one tensor, and the verdict on it."""

from collections.abc import Iterable, Mapping
from typing import NotRequired, TypedDict

import torch
from torch import Tensor

from refzoo.batching import common_length
from refzoo.goldens.candidates.experts import experts_overlap, following, ports_choices
from refzoo.goldens.candidates.shapes import LAST_POSITION, overlap
from refzoo.goldens.record.arithmetic import Arithmetic
from refzoo.goldens.record.keys import split_key
from refzoo.goldens.record.measures import (
    by_position,
    float16_share,
    nan_as_infinity,
    one_rounding,
    position_errors,
    unit_roundoff,
)
from refzoo.goldens.record.routing import Route
from refzoo.goldens.record.stored_golden import Golden

LONGEST_SUM = 4096  # Ports split a longer sum into parts.
TOKENS_SHOWN = 4


class Line(TypedDict):
    """The verdict on one tensor. One of the wrong shape has no error, and none of the figures after `shape`."""

    name: str
    passed: bool
    error: float | None
    limit: float
    shape: list[int]
    max_abs: NotRequired[float]
    position: NotRequired[int]  # the worst
    channel: NotRequired[int]  # the worst at that position
    from_position: NotRequired[int | None]  # the first that is over the limit
    float16_share: NotRequired[float]  # the reference's largest value, over float16's
    fault: NotRequired[str]  # what fails it whatever the limit


def first_wrong(lines: Iterable[Line]) -> Line | None:
    return next((line for line in lines if not line["passed"]), None)


def limit_of(noise: float, arithmetic: Arithmetic, stored: torch.dtype, width: int) -> float:
    """The measured noise, or at least one rounding, with its margin; and what a plain float32 loop loses in a sum.

    A sum of squares can round the same way at every term, and its error then scales all of a norm's output.
    """
    summing = 4 * min(width, LONGEST_SUM) * unit_roundoff(torch.float32) ** 2
    return arithmetic.margin * max(noise, one_rounding(arithmetic, stored)) + summing


def verdict(
    key: str, given: Tensor, reference: Tensor, limit: float, before: int | None = None, capped: bool = True
) -> Line:
    """Only the positions `before` that one are judged, if it is given."""
    line = Line(name=key, passed=False, error=None, limit=limit, shape=list(given.shape))
    found = overlap(key, given, reference.shape)
    if found is None:
        line["fault"] = f"the shape is {list(given.shape)}, and the golden's is {list(reference.shape)}"
        return line
    covered = reference[found.region]
    errors = position_errors(key, found.values, covered, capped)[:before]
    gaps = nan_as_infinity((by_position(key, found.values) - by_position(key, covered)).abs())[:before]
    first_position = len(reference) - 1 if found.region == LAST_POSITION else 0
    worst = int(errors.argmax())
    wrong = (errors > limit).nonzero().flatten().tolist()
    line["error"] = float(errors[worst])
    line["max_abs"] = float(gaps.max())
    line["position"] = first_position + worst
    line["channel"] = int(gaps[worst].argmax())
    line["from_position"] = first_position + wrong[0] if wrong else None
    line["float16_share"] = float16_share(reference)
    if given.isfinite().all():
        line["passed"] = not wrong
    else:
        line["fault"] = "it holds NaN or infinity"
    return line


def choices_verdict(key: str, given: Tensor, ours: Route, limit: float, before: int | None = None) -> Line:
    """`limit` is that of the router's logits. Only the positions `before` that one are judged."""
    line = Line(name=key, passed=False, error=None, limit=limit, shape=list(given.shape))
    found = ports_choices(key, given, ours)
    if experts_overlap(key, given, ours.chosen.shape) is None:
        line["fault"] = f"the shape is {list(given.shape)}, and the golden's is {list(ours.chosen.shape)}"
    elif found is None:
        line["fault"] = f"a token's experts must be different whole numbers from 0 to {ours.logits.shape[-1] - 1}"
    else:
        theirs = following(ours, found)
        errors = theirs.errors()[:before]
        if found.region == LAST_POSITION:
            errors[: len(ours.chosen) - 1] = 0
        worst = int(errors.argmax())
        wrong = (errors > limit).nonzero().flatten().tolist()
        line["passed"] = not wrong
        line["error"] = float(errors[worst])
        line["max_abs"] = max(0.0, float(theirs.gaps()[:before].max()))
        line["position"] = worst
        line["channel"] = int(theirs.logits[worst, theirs.chosen[worst]].argmin())
        line["from_position"] = wrong[0] if wrong else None
    return line


def ids_failure(key: str, theirs: list[int], ours: list[int], start: int = 0) -> Line:
    place = common_length(theirs, ours)
    shown = slice(place, place + TOKENS_SHOWN)
    fault = f"from position {start + place} the port has the ids {theirs[shown]}, and the golden {ours[shown]}"
    fault += f" ({len(theirs)} and {len(ours)} in all)"
    if place < len(theirs):
        fault = f"position {start + place} is token {theirs[place]}; {fault}"
    return Line(name=key, passed=False, error=None, limit=0.0, shape=[len(theirs)], from_position=place, fault=fault)


def first_wrong_ids(prompts: Mapping[str, list[int]], golden: Golden) -> Line | None:
    passes = golden.about.inputs.passes()
    for key, theirs in prompts.items():
        ours = list(passes[split_key(key)[0]].ids)
        if theirs != ours:
            return ids_failure(key, theirs, ours, golden.about.inputs.start_of(key))
    return None
