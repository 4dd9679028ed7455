"""Mistakes in LongRoPE: in the choice of its factors, and in its attention factor."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from refzoo.goldens.record.runs import Run
from refzoo.ops import Rotate
from refzoo.ops.rope import LongRope, Rotation

from .mistake import Mistake, Site
from .rope import rotate_by

Change = Callable[[LongRope, int], LongRope | None]  # It also takes the sequence's length at the end of the pass.


def _has_longrope(run: Run, module: nn.Module) -> bool:
    return run.rope is not None and run.rope.config.longrope is not None


def _mistake(cause: str, change: Change) -> Mistake:
    def wrong(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
        config = site.rope.config
        assert config.longrope
        length = int(rotation.positions.max()) + 1
        return rotate_by(replace(config, longrope=change(config.longrope, length)), x, rotation)

    return Mistake(cause, Rotate, wrong, only_if=_has_longrope)


def _switched_early(longrope: LongRope, length: int) -> LongRope:
    return replace(longrope, is_long=longrope.is_long or length == longrope.original_context)


def _without_factors(longrope: LongRope, length: int) -> LongRope:
    ones = (1.0,) * len(longrope.factors)
    return replace(longrope, short_factors=ones, long_factors=ones)


MISTAKES = (
    _mistake(
        "LongRoPE's long factors at exactly the original length, as when the switch is one token early", _switched_early
    ),
    _mistake(
        "LongRoPE's long factors, where the golden's context takes the short ones",
        lambda longrope, length: replace(longrope, is_long=True),
    ),
    _mistake(
        "LongRoPE's short factors, where the golden's context takes the long ones at every position",
        lambda longrope, length: replace(longrope, is_long=False),
    ),
    _mistake("LongRoPE's factors ignored", _without_factors),
    _mistake(
        "LongRoPE's attention factor left out; it applies to short inputs too",
        lambda longrope, length: replace(longrope, magnitude=1.0),
    ),
    _mistake("plain RoPE, with neither LongRoPE's factors nor its attention factor", lambda longrope, length: None),
)
