"""What counts as a cause: a mistake with which the reference gives the port's own tensor."""

from collections.abc import Sequence
from typing import NamedTuple

from refzoo.goldens.judge.verdicts import Line

Cause = str  # the sentences that a report gives for a failure
FIT = "This matches"
NO_FIT = "No known mistake reproduces it"
OTHERS_SHOWN = 3
EXACT = 1e-8  # as the share of a failure that is left
COARSE_LIMIT = 1e-6  # Under a wider limit, a mistake that only resembles the port's could fit.


class Explanation(NamedTuple):
    cause: str
    error: float  # what is left of the failure if the reference has that fault too
    is_rough: bool = False  # The fault is a rounding, so what is left may be over the limit.
    is_fitted: bool = False  # A number was chosen to fit, and another module's number may fit as well.


def is_conclusive(error: float, failure: Line) -> bool:
    """Whether an explanation is so exact that no later one could be a better one."""
    return failure["limit"] <= COARSE_LIMIT and error <= min(failure["limit"], (failure["error"] or 0) * EXACT)


def best_cause(explanations: Sequence[Explanation], failure: Line) -> Cause | None:
    """The first that leaves only rounding, explains most of the failure, and is near the best, as a sentence."""
    is_coarse = failure["limit"] > COARSE_LIMIT
    least = min((explanation.error for explanation in explanations), default=0)
    near_the_best = (1.5 if is_coarse else 4) * least + 1e-14
    explains_most = (failure["error"] or 0) / (10 if is_coarse else 4)
    only_rounding = failure["limit"] / (3 if is_coarse else 1)
    bound = min(only_rounding, explains_most, near_the_best)
    rough_bound = min((failure["error"] or 0) / 4, near_the_best)
    fitting = [one for one in explanations if one.error <= (rough_bound if one.is_rough else bound)]
    if not fitting:
        return None
    first, *rest = fitting
    others = dict.fromkeys(one.cause for one in rest if first.is_fitted and one.is_fitted and one.cause != first.cause)
    return " ".join([f"{FIT} {first.cause}.", *(f"So does {cause}." for cause in list(others)[:OTHERS_SHOWN])])
