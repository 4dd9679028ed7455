"""Hints for a failure that no mistake reproduces, such as the positions and channels that are wrong."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from refzoo.goldens.candidates.shapes import overlap
from refzoo.goldens.judge.verdicts import Line
from refzoo.goldens.record.keys import Trait, has_trait, split_key
from refzoo.goldens.record.measures import by_position, position_errors
from refzoo.goldens.record.runs import Run
from refzoo.ops.blocks import PLAIN_TYPES

from .layouts import spans
from .mistakes.blocks import stored_weight

LEAST_TILE = 8
PLAINLY_WRONG = 100  # times the limit
FEW = 0.75  # of the channels


def place_hints(failure: Line, given: Tensor, exact: Tensor, start: int) -> Iterator[str]:
    """Sentences on the positions and the channels that are wrong. `start` is the position of the first row."""
    key = failure["name"]
    found = overlap(key, given, exact.shape)
    if found is None:
        return
    ours = by_position(key, exact[found.region])
    gaps = (by_position(key, found.values) - ours).square()
    is_wrong = position_errors(key, found.values, exact[found.region]) > failure["limit"]
    first = start + (failure.get("from_position") or 0)
    is_whole = found.values.shape == exact.shape
    if is_whole and first >= LEAST_TILE and first % LEAST_TILE == 0 and first != start:
        size = first & -first
        yield f"It is right before position {first}, so check the boundary of a tile or chunk of {size}."
    elif is_whole and not is_wrong.all() and first > start + 1:
        yield f"It is wrong only at position {spans(is_wrong, start)}."
    channels = gaps[is_wrong].mean(0) > PLAINLY_WRONG * failure["limit"] * ours[is_wrong].square().mean()
    is_rest_right = gaps[is_wrong][:, ~channels].mean() <= failure["limit"] * ours[is_wrong].square().mean()
    if channels.any() and is_rest_right and channels.float().mean() <= FEW:
        yield f"It is wrong only in channel {spans(channels)}."


def weight_hints(run: Run, lines: Sequence[Line], failure: Line) -> Iterator[str]:
    """Names the block type, if every product with such a weight is wrong."""
    kinds = {line["name"]: stored_weight(run, split_key(line["name"])[1]) for line in lines}
    own = kinds[failure["name"]]
    if own is None or own.kind in PLAIN_TYPES:
        return
    alike = [line for line in lines if (weight := kinds[line["name"]]) and weight.kind == own.kind]
    if not any(line["passed"] for line in alike):
        yield f"Its weight is {own.kind}, and every output of such a weight is wrong: check how {own.kind} is unpacked."


def state_hints(key: str) -> Iterator[str]:
    if has_trait(key, Trait.READS_A_STATE):
        yield "Check too that no padding, other sample or rejected token is left in the layer's state."


def overflow_hints(failure: Line) -> Iterator[str]:
    if failure.get("float16_share", 0) >= 1:
        top = torch.finfo(torch.float16).max
        yield f"The reference reaches {failure['float16_share'] * top:,.0f} here, which overflows float16."
