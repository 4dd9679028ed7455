"""How a router's choices are judged: as sets, and by the logits that they were made from."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from .key_traits import Trait, has_trait
from .measures import LAST_POSITION, Line, Overlap, overlap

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


def is_choices(key: str) -> bool:
    return has_trait(key, Trait.CHOICES)


def logits_key(key: str) -> str:
    """The key of the router's logits, from that of another part of the same `Experts`."""
    return f"{key.rpartition('.')[0]}.gate"


def choices_key(key: str) -> str:
    return f"{key.rpartition('.')[0]}.chosen"


def same_sets(first: Tensor, second: Tensor) -> Tensor:
    return (first.sort().values == second.sort().values).all(-1)


def are_experts(values: Tensor, experts: int) -> bool:
    """Whether each row names different ones of so many experts."""
    ranked = values.double().sort().values
    is_index = (ranked == ranked.round()) & (ranked >= 0) & (ranked < experts)
    return bool(is_index.all() and (ranked.diff() > 0).all())


def experts_used(key: str, given: Tensor, shape: torch.Size) -> int | None:
    """How many experts a token has in a candidate's tensor, if its other axes are those of our `shape`."""
    if not (is_choices(key) or has_trait(key, Trait.IN_CHOSEN_ORDER)) or given.ndim < len(shape):
        return None
    tokens, used, *channels = given.shape[-len(shape) :]
    fits = tokens == shape[0] and channels == list(shape[2:]) and given.shape[: -len(shape)].numel() == 1
    return used if fits else None


def is_summed(key: str, given: Tensor, shape: Sequence[int]) -> bool:
    """Whether a candidate has [T, D] for our experts' outputs [T, k, D], as a module of that name gives elsewhere."""
    if not has_trait(key, Trait.IN_CHOSEN_ORDER) or len(shape) != 3:
        return False
    tokens, _, width = shape
    return given.shape in ((tokens, width), (1, tokens, width))


def ports_choices(key: str, given: Tensor | None, ours: Route) -> Overlap | None:
    """The candidate's choices as indices. None if it has none that could be followed."""
    found = None if given is None else _overlap(key, given, ours.chosen.shape)
    if found is None or not are_experts(found.values, ours.logits.shape[-1]):
        return None
    return Overlap(found.values.to(ours.chosen), found.region)


def _overlap(key: str, given: Tensor, shape: torch.Size) -> Overlap | None:
    """One expert for each of k tokens must not be taken for the k experts of the last token."""
    return overlap(key, given, shape) if experts_used(key, given, shape) in (None, shape[1]) else None


def following(ours: Route, theirs: Overlap | None) -> Route:
    if theirs is None:
        return ours
    chosen = ours.chosen.clone()
    chosen[theirs.region] = theirs.values
    return Route(ours.logits, chosen)


def choices_verdict(key: str, given: Tensor, ours: Route, limit: float, before: int | None = None) -> Line:
    """`limit` is that of the router's logits. Only the positions `before` that one are judged."""
    line = Line(name=key, passed=False, error=None, limit=limit, shape=list(given.shape))
    found = ports_choices(key, given, ours)
    if _overlap(key, given, ours.chosen.shape) is None:
        line["fault"] = f"the shape is {list(given.shape)}, and the golden's is {list(ours.chosen.shape)}"
    elif found is None:
        line["fault"] = f"a token's experts must be different whole numbers from 0 to {ours.logits.shape[-1] - 1}"
    else:
        theirs = following(ours, found)
        errors = theirs.errors()[:before]
        if found.region == LAST_POSITION:
            errors[: len(ours.chosen) - 1] = 0
        worst = int(errors.argmax())
        wrong = (errors > limit).nonzero().flatten().tolist()
        line["passed"] = not wrong
        line["error"] = float(errors[worst])
        line["max_abs"] = max(0.0, float(theirs.gaps()[:before].max()))
        line["position"] = worst
        line["channel"] = int(theirs.logits[worst, theirs.chosen[worst]].argmin())
        line["from_position"] = wrong[0] if wrong else None
    return line


def in_our_order(key: str, given: Tensor, ours: Tensor, order: Tensor | None = None) -> Tensor:
    """A candidate's weights [T, k] or outputs [T, k, D], with each token's experts in the order of `ours`.

    `order` [T, k] says where the candidate has each of our experts. Without it they are matched by their values.
    """
    found = _overlap(key, given, ours.shape)
    if found is None or not given.isfinite().all():
        return given
    order = _matching(found.values.double(), ours[found.region].to("cpu", torch.float64)) if order is None else order
    rows = torch.arange(len(found.values))[:, None]
    return found.values[rows, order[-len(rows) :]].reshape(given.shape)


def _matching(theirs: Tensor, ours: Tensor) -> Tensor:
    if ours.ndim == 2:
        return theirs.argsort().gather(-1, ours.argsort().argsort())
    nearest = torch.cdist(ours, theirs).argmin(-1)
    unmoved = torch.arange(ours.shape[1])
    return torch.where(same_sets(nearest, unmoved)[:, None], nearest, unmoved)


def other_count_cause(key: str, given: Tensor, shape: torch.Size) -> str | None:
    used = experts_used(key, given, shape)
    if used is None or used == shape[1]:
        return None
    return f"This matches a top-k of {used} in the router, in place of {shape[1]}."
