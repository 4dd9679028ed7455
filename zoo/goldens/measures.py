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


def position_errors(key: str, values: Tensor, reference: Tensor) -> Tensor:
    """Σ(a − b)² / Σb² at each position, so that neither many good positions nor one huge one can hide a bad one."""
    values = by_position(key, values)
    reference = by_position(key, reference)
    energy = reference.square().sum(1)
    # This floor keeps a position of near zeros from counting for much.
    floor = 1.0 if has_trait(key, Trait.ONE_LOGIT) else energy[energy > 0].median().nan_to_num(1.0) / 100
    return _nan_as_infinity((values - reference).square().sum(1) / (energy + floor))


def _nan_as_infinity(errors: Tensor) -> Tensor:
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)


def error_of(key: str, values: Tensor, reference: Tensor) -> float:
    return float(position_errors(key, values, reference).max())


def unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(torch.float32 if dtype == torch.float64 else dtype).eps / 2


def limit_of(noise: float, arithmetic: Arithmetic, stored: torch.dtype, width: int) -> float:
    """The measured noise, or at least one rounding, with its margin; and what a plain float32 loop loses in a sum."""
    rounding = max(unit_roundoff(arithmetic.dtype), unit_roundoff(stored)) ** 2 / 3
    summing = unit_roundoff(torch.float32) ** 2 * width / 8
    return arithmetic.margin * max(noise, rounding) + summing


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


def verdict(key: str, given: Tensor, reference: Tensor, limit: float, before: int | None = None) -> Line:
    """Only the positions `before` that one are judged, if it is given."""
    line = Line(name=key, passed=False, error=None, limit=limit, shape=list(given.shape))
    found = overlap(key, given, reference.shape)
    if found is None:
        line["fault"] = f"the shape is {list(given.shape)}, and the golden's is {list(reference.shape)}"
        return line
    covered = reference[found.region]
    errors = position_errors(key, found.values, covered)[:before]
    gaps = _nan_as_infinity((by_position(key, found.values) - by_position(key, covered)).abs())[:before]
    first_position = len(reference) - 1 if found.region == LAST_POSITION else 0
    worst = int(errors.argmax())
    wrong = (errors > limit).nonzero().flatten().tolist()
    line["error"] = float(errors[worst])
    line["max_abs"] = float(gaps.max())
    line["position"] = first_position + worst
    line["channel"] = int(gaps[worst].argmax())
    line["from_position"] = first_position + wrong[0] if wrong else None
    if given.isfinite().all():
        line["passed"] = not wrong
    else:
        line["fault"] = "it holds NaN or infinity"
    return line
