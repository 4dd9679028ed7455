"""One trial of a mistake, and the search for the value with which it best fits the port."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .mistakes.mistake import Mistake, Setting

FIT_STEPS = 12
FIT_FIRST_STEP = 1.02  # as a factor on the value
FIT_PROGRESS = 0.7  # A fit goes on while each step leaves less than this share of the error.

Scope = tuple[str, ...]  # the paths of the modules that make a mistake together


class Trial(NamedTuple):
    mistake: Mistake
    scope: Scope
    value: Setting
    only_pass: str | None  # the prefix of the one pass that makes the mistake; None for all passes


class Outcome(NamedTuple):
    """How the failing tensor compares in a trial."""

    trial: Trial
    error: float = math.inf
    residual: Tensor | None = None  # None if the trial gave no tensor to compare


def best_fit(start: Trial, attempt: Callable[[Trial], Outcome]) -> Outcome:
    """The secant method, for as long as the error falls fast."""
    best = attempt(start)
    previous = attempt(_scaled(start, FIT_FIRST_STEP))
    for _ in range(FIT_STEPS):
        shift = _secant_shift(best, previous)
        if shift is None:
            break
        # The residual may be linear in the value's logarithm or in the value itself, so both steps are tried.
        factors = (math.exp(shift), max(1 + shift, 0.01))
        steps = [attempt(_scaled(best.trial, factor)) for factor in factors]
        step = min(steps, key=lambda outcome: outcome.error)
        if not step.error < FIT_PROGRESS * best.error and _overshoots(step, best):
            step = attempt(_scaled(best.trial, math.exp(shift / 2)))
        if not step.error < FIT_PROGRESS * best.error:
            break
        previous = best
        best = step
    return best


def _number(trial: Trial) -> float:
    assert isinstance(trial.value, int | float)
    return trial.value


def _scaled(trial: Trial, factor: float) -> Trial:
    return trial._replace(value=_number(trial) * factor)


def _overshoots(step: Outcome, start: Outcome) -> bool:
    """Whether the residual has changed direction, so that the right value lies between the two."""
    if step.residual is None or start.residual is None or step.residual.shape != start.residual.shape:
        return False
    return bool(step.residual @ start.residual < 0)


def _secant_shift(best: Outcome, previous: Outcome) -> float | None:
    """The change in the value's logarithm that leaves the least residual, on the line through two outcomes."""
    if best.residual is None or previous.residual is None or best.residual.shape != previous.residual.shape:
        return None
    if best.trial.value == previous.trial.value:
        return None
    distance = math.log(_number(best.trial) / _number(previous.trial))
    slope = (best.residual - previous.residual) / distance
    shift = -(slope @ best.residual) / (slope @ slope)
    return float(shift.nan_to_num().clamp(-2, 2))
