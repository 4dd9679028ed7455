"""A router's choices, and the near ties in its logits that could change them."""

from itertools import combinations
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

CONTESTED_RANKS = 3  # On each side of the cut, this many experts may change sides in a near tie.


class Flip(TypedDict):
    """An excused flip: at a near tie, the port chose other experts than the reference."""

    name: str
    position: int
    ours: list[int]
    theirs: list[int]
    gap: float  # how far the logit of an expert that the port left out lies above that of one it chose


class Route(NamedTuple):
    """What one router did in one pass."""

    logits: Tensor  # [T, E]
    chosen: Tensor  # [T, k]

    def gaps(self) -> Tensor:
        """[T]: how far the best expert that is left out lies above the worst chosen one. It is negative at no flip."""
        logits = self.logits.to("cpu", torch.float64)
        return logits.scatter(-1, self.chosen, -torch.inf).amax(-1) - logits.gather(-1, self.chosen).amin(-1)

    def errors(self) -> Tensor:
        """[T]: the error of the logits that explains the choices, if two logits each move by half of the gap."""
        return self._as_error(self.gaps().clamp(min=0))

    def near_ties(self, limit: float) -> Tensor:
        """[T]: whether logits whose error is within `limit` could lead to other choices."""
        return self._as_error(self.gaps()) <= limit

    def _as_error(self, gaps: Tensor) -> Tensor:
        mean_squares = self.logits.to("cpu", torch.float64).square().mean(-1)
        return (gaps / 2).square() / mean_squares.clamp(min=torch.finfo(torch.float64).tiny)

    def alternatives(self, position: int, limit: float) -> list[Tensor]:
        """The other choices [k] that a token may make within `limit`, the likeliest first."""
        logits = self.logits[position]
        used = self.chosen.shape[-1]
        ranked = logits.argsort(descending=True).tolist()
        safe = max(0, used - CONTESTED_RANKS)
        contested = ranked[safe : used + CONTESTED_RANKS]
        choices = torch.tensor([[*ranked[:safe], *rest] for rest in combinations(contested, used - safe)])
        errors = Route(logits.expand(len(choices), -1), choices).errors()
        is_other = ~same_sets(choices, self.chosen[position])
        return [choices[index] for index in errors.argsort(stable=True) if is_other[index] and errors[index] <= limit]

    def flips(self, key: str, ours: Tensor) -> list[Flip]:
        """Wherever these choices are not `ours` [T, k]."""
        gaps = self.gaps()
        return [
            Flip(
                name=key,
                position=position,
                ours=sorted(ours[position].tolist()),
                theirs=sorted(self.chosen[position].tolist()),
                gap=float(gaps[position]),
            )
            for position in (~same_sets(self.chosen, ours)).nonzero().flatten().tolist()
        ]


def same_sets(first: Tensor, second: Tensor) -> Tensor:
    return (first.sort().values == second.sort().values).all(-1)


def are_experts(values: Tensor, experts: int) -> bool:
    """Whether each row names different ones of so many experts."""
    ranked = values.double().sort().values
    is_index = (ranked == ranked.round()) & (ranked >= 0) & (ranked < experts)
    return bool(is_index.all() and (ranked.diff() > 0).all())
