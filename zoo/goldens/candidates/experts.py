"""A port's chosen experts, and their weights and outputs, which may be in any order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from refzoo.goldens.record.keys import Trait, has_trait, is_choices
from refzoo.goldens.record.routing import Route, are_experts, same_sets

from .shapes import Overlap, overlap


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
    found = None if given is None else experts_overlap(key, given, ours.chosen.shape)
    if found is None or not are_experts(found.values, ours.logits.shape[-1]):
        return None
    return Overlap(found.values.to(ours.chosen), found.region)


def experts_overlap(key: str, given: Tensor, shape: torch.Size) -> Overlap | None:
    """One expert for each of k tokens must not be taken for the k experts of the last token."""
    return overlap(key, given, shape) if experts_used(key, given, shape) in (None, shape[1]) else None


def following(ours: Route, theirs: Overlap | None) -> Route:
    if theirs is None:
        return ours
    chosen = ours.chosen.clone()
    chosen[theirs.region] = theirs.values
    return Route(ours.logits, chosen)


def in_our_order(key: str, given: Tensor, ours: Tensor, order: Tensor | None = None) -> Tensor:
    """A candidate's weights [T, k] or outputs [T, k, D], with each token's experts in the order of `ours`.

    `order` [T, k] says where the candidate has each of our experts. Without it they are matched by their values.
    """
    found = experts_overlap(key, given, ours.shape)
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
