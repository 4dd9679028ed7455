"""How far a tensor is from the reference, and how far rounding allows it to be."""

import re
from typing import Any

import torch
from torch import Tensor

from .arithmetic import Arithmetic

_POSITIONS_SECOND = re.compile(r"\.probs$|\.conv\.|\.subsampling\.layers\.")  # heads or channels come first
_ENCODER_LENGTH = re.compile(r"front_end|model\.encoder|decoder\.proj|encoder_attn\.([kv]_proj|attend\.probs)")


def by_position(key: str, tensor: Tensor) -> Tensor:
    """[positions, channels], in float64."""
    tensor = tensor.movedim(1, 0) if _POSITIONS_SECOND.search(key) and tensor.ndim > 1 else torch.atleast_2d(tensor)
    return tensor.flatten(1).to("cpu", torch.float64)


def position_errors(key: str, values: Tensor, reference: Tensor) -> Tensor:
    """Σ(a − b)² / Σb² at each position, so that neither many good positions nor one huge one can hide a bad one."""
    values, reference = by_position(key, values), by_position(key, reference)
    energy = reference.square().sum(1)
    typical = energy[energy > 0].median().nan_to_num(1.0)  # keeps a position of near zeros from counting for much
    return ((values - reference).square().sum(1) / (energy + typical / 100)).nan_to_num(torch.inf, torch.inf)


def error_of(key: str, values: Tensor, reference: Tensor) -> float:
    return float(position_errors(key, values, reference).max())


def unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(torch.float32 if dtype == torch.float64 else dtype).eps / 2


def limit_of(noise: float, arithmetic: Arithmetic, stored: torch.dtype, width: int) -> float:
    """The measured noise, or at least one rounding, with its margin; and what a plain float32 loop loses in a sum."""
    rounding = max(unit_roundoff(arithmetic.dtype), unit_roundoff(stored)) ** 2 / 3
    return arithmetic.margin * max(noise, rounding) + unit_roundoff(torch.float32) ** 2 * width / 8


def overlap(key: str, values: Tensor, shape: torch.Size) -> tuple[Tensor, tuple[slice, ...]] | None:
    """A candidate's values in our layout, and the part of our tensor that they cover. None if the shape is wrong."""
    if values.numel() == shape.numel():
        return values.reshape(shape), (slice(None),)
    while values.ndim > len(shape) and len(values) == 1:
        values = values[0]
    if len(shape) > 1 and values.numel() == shape[1:].numel() and not _POSITIONS_SECOND.search(key):
        return values.reshape(1, *shape[1:]), (slice(-1, None),)  # the last position alone
    if values.ndim != len(shape):
        return None
    extra = [theirs - ours for theirs, ours in zip(values.shape, shape, strict=True)]
    if key.endswith(".probs") and extra[-1] > 0 and not any(extra[:-1]) and not values[..., shape[-1] :].any():
        return values[..., : shape[-1]], (slice(None),)  # unused cache slots
    if key == "front_end" and extra == [-1, 0]:
        return values, (slice(-1),)  # without the padding frame
    # Ports may carry that frame through the encoder: one more state, and one more offset at each end.
    ends = 2 if key.endswith(("encode_positions", "relative_k_proj")) else 1
    frame_axes = {
        "encoder_attn.attend.probs": (2,),
        ".probs": (1, 2),
        "": (1,) if _POSITIONS_SECOND.search(key) else (0,),
    }
    axes = next(axes for ending, axes in frame_axes.items() if key.endswith(ending))
    if not _ENCODER_LENGTH.search(key) or any(
        more and (more != ends or axis not in axes) for axis, more in enumerate(extra)
    ):
        return None
    return values[tuple(slice(ends - 1, -1) if more else slice(None) for more in extra)], (slice(None),)


def verdict(key: str, given: Tensor, reference: Tensor, limit: float) -> dict[str, Any]:
    """One line of a report."""
    line = {"name": key, "passed": False, "error": None, "limit": limit, "shape": list(given.shape)}
    if (found := overlap(key, given, reference.shape)) is None:
        return line | {"fault": f"the shape is {list(given.shape)}, and the golden's is {list(reference.shape)}"}
    values, region = found
    errors = position_errors(key, values, reference[region])
    gaps = (by_position(key, values) - by_position(key, reference[region])).abs().nan_to_num(torch.inf, torch.inf)
    skipped = len(reference) - 1 if region == (slice(-1, None),) else 0
    worst, wrong = int(errors.argmax()), (errors > limit).nonzero()
    line |= {
        "passed": not len(wrong),
        "error": float(errors[worst]),
        "max_abs": float(gaps.max()),
        "position": worst + skipped,
        "channel": int(gaps[worst].argmax()),
        "from_position": int(wrong[0]) + skipped if len(wrong) else None,
    }
    return line if given.isfinite().all() else line | {"passed": False, "fault": "it holds NaN or infinity"}
