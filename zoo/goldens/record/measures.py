"""How far a tensor is from the reference."""

import torch
from torch import Tensor

from .arithmetic import Arithmetic
from .keys import Trait, has_trait

OUTLIER = 8  # times the size of a position's ordinary values
OUTLIER_SHARE = 32  # Up to one channel in this many may be an outlier.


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
    return nan_as_infinity(gaps.sum(1) / (energy + floor))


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


def nan_as_infinity(errors: Tensor) -> Tensor:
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
