"""How far a tensor is from the reference, and how far rounding allows it to be."""

from collections.abc import Iterable
from typing import NamedTuple, NotRequired, TypedDict

import torch
from torch import Tensor

from .arithmetic import Arithmetic
from .key_traits import Trait, has_trait

WHOLE = slice(None)
LAST_POSITION = slice(-1, None)
BUT_LAST_POSITION = slice(-1)
OUTLIER = 8  # times the size of a position's ordinary values
OUTLIER_SHARE = 32  # Up to one channel in this many may be an outlier.
LONGEST_SUM = 4096  # Ports split a longer sum into parts.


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


class Overlap(NamedTuple):
    values: Tensor  # the candidate's, in our layout
    region: slice  # the part of our tensor's first axis that they cover


def first_wrong(lines: Iterable[Line]) -> Line | None:
    return next((line for line in lines if not line["passed"]), None)


def by_position(key: str, tensor: Tensor) -> Tensor:
    """[positions, channels], in float64."""
    if has_trait(key, Trait.NO_POSITIONS):
        tensor = tensor[None]
    elif has_trait(key, Trait.POSITIONS_SECOND) and tensor.ndim > 1:
        tensor = tensor.movedim(1, 0)
    return torch.atleast_2d(tensor).flatten(1).to("cpu", torch.float64)


def position_errors(key: str, values: Tensor, reference: Tensor, capped: bool = True) -> Tensor:
    """Σ(a − b)² / Σb² at each position, so that neither many good positions nor one huge one can hide a bad one.

    If `capped`, an outlier and its error are both scaled down, so that a huge channel hides no other.
    """
    reference = by_position(key, reference)
    squares = reference.square()
    gaps = (by_position(key, values) - reference).square()
    if capped and not has_trait(key, Trait.PROBABILITIES):
        weights = _outlier_weights(squares)
        squares = squares * weights
        gaps = gaps * weights
    energy = squares.sum(1)
    # This floor keeps a position of near zeros from counting for much.
    floor = 1.0 if has_trait(key, Trait.ONE_LOGIT) else energy[energy > 0].median().nan_to_num(1.0) / 100
    return _nan_as_infinity(gaps.sum(1) / (energy + floor))


def _outlier_weights(squares: Tensor) -> Tensor | float:
    """The factor that brings each squared value down to the cap of its position."""
    width = squares.shape[1]
    left_out = width // OUTLIER_SHARE
    if not left_out:
        return 1.0
    largest = squares.topk(left_out, sorted=False).values
    ordinary = (squares.sum(1, keepdim=True) - largest.sum(1, keepdim=True)) / (width - left_out)
    cap = OUTLIER**2 * ordinary
    return torch.where((squares > cap) & (cap > 0), cap / squares, 1.0)


def _nan_as_infinity(errors: Tensor) -> Tensor:
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)


def error_of(key: str, values: Tensor, reference: Tensor, capped: bool = True) -> float:
    return float(position_errors(key, values, reference, capped).max())


def float16_share(values: Tensor) -> float:
    """At 1 and above, the tensor overflows float16."""
    return float(values.abs().max()) / torch.finfo(torch.float16).max


def unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(torch.float32 if dtype == torch.float64 else dtype).eps / 2


def one_rounding(arithmetic: Arithmetic, stored: torch.dtype) -> float:
    """The error of values that are rounded once, as the port computes or as it stores them."""
    return max(unit_roundoff(arithmetic.dtype), unit_roundoff(stored)) ** 2 / 3


def limit_of(noise: float, arithmetic: Arithmetic, stored: torch.dtype, width: int) -> float:
    """The measured noise, or at least one rounding, with its margin; and what a plain float32 loop loses in a sum.

    A sum of squares can round the same way at every term, and its error then scales all of a norm's output.
    """
    summing = 4 * min(width, LONGEST_SUM) * unit_roundoff(torch.float32) ** 2
    return arithmetic.margin * max(noise, one_rounding(arithmetic, stored)) + summing


def overlap(key: str, values: Tensor, shape: torch.Size) -> Overlap | None:
    """How a candidate's values lie on our tensor of `shape`. None if their shape is wrong."""
    if values.numel() == shape.numel():
        return Overlap(values.reshape(shape), WHOLE)
    while values.ndim > len(shape) and len(values) == 1:
        values = values[0]
    if has_positions_first(key, shape) and values.numel() == shape[1:].numel():
        return Overlap(values.reshape(1, *shape[1:]), LAST_POSITION)
    if values.ndim != len(shape):
        return None
    if _has_unused_slots(key, values, shape):
        return Overlap(values[..., : shape[-1]], WHOLE)
    if has_trait(key, Trait.ENDS_IN_PADDING) and values.shape == (shape[0] - 1, *shape[1:]):
        return Overlap(values, BUT_LAST_POSITION)
    if has_trait(key, Trait.ENCODER_FRAMES):
        return _without_padding_frame(key, values, shape)
    return None


def has_positions_first(key: str, shape: torch.Size) -> bool:
    return len(shape) > 1 and not has_trait(key, Trait.POSITIONS_SECOND) and not has_trait(key, Trait.NO_POSITIONS)


def _has_unused_slots(key: str, values: Tensor, shape: torch.Size) -> bool:
    """Whether these are attention weights over a longer cache, with nothing on the slots that we do not have."""
    is_wider = values.shape[:-1] == shape[:-1] and values.shape[-1] > shape[-1]
    return has_trait(key, Trait.PROBABILITIES) and is_wider and not values[..., shape[-1] :].any()


def _without_padding_frame(key: str, values: Tensor, shape: torch.Size) -> Overlap | None:
    """A port may carry that frame through the encoder. It then has one more state, and one more offset at each end."""
    before = 1 if has_trait(key, Trait.FRAME_OFFSETS) else 0
    for axis, length in enumerate(shape):
        if values.shape[axis] == length:
            continue
        if axis not in _frame_axes(key) or values.shape[axis] != before + length + 1:
            return None
        values = values.narrow(axis, before, length)
    return Overlap(values, WHOLE)


def _frame_axes(key: str) -> tuple[int, ...]:
    if has_trait(key, Trait.FRAMES_AS_KEYS):
        return (2,)
    if has_trait(key, Trait.PROBABILITIES):
        return (1, 2)
    return (1,) if has_trait(key, Trait.POSITIONS_SECOND) else (0,)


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
    gaps = _nan_as_infinity((by_position(key, found.values) - by_position(key, covered)).abs())[:before]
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
