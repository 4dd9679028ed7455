"""Which part of a golden's tensor a port's tensor covers, where their shapes differ."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from refzoo.goldens.record.keys import Trait, has_trait
from refzoo.goldens.record.measures import error_of

WHOLE = slice(None)
LAST_POSITION = slice(-1, None)
BUT_LAST_POSITION = slice(-1)


class Overlap(NamedTuple):
    values: Tensor  # the candidate's, in our layout
    region: slice  # the part of our tensor's first axis that they cover


def overlap(key: str, values: Tensor, shape: torch.Size) -> Overlap | None:
    """The candidate's values, and the part of our tensor of `shape` that they cover. None if their shape is wrong."""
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


def overlap_error(key: str, given: Tensor, ours: Tensor) -> float:
    """The error over the part of `ours` that a port's tensor covers. It is infinite if the shape is wrong."""
    found = overlap(key, given, ours.shape)
    return math.inf if found is None else error_of(key, found.values, ours[found.region])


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
