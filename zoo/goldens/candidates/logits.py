"""Logits as ports give them, and what their errors mean for the next token."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from refzoo.goldens.record.arithmetic import Arithmetic
from refzoo.goldens.record.keys import Trait, has_trait
from refzoo.goldens.record.measures import one_rounding

from .shapes import overlap

NORMALISED = 0.05  # Log-probabilities in bfloat16 have a log-sum-exp this near to 0.
MASKED = -1e4  # A port rules a token out with a logit of this or less.
# A server gives figures for its best tokens only. In a row made from its reply, these stand for the others.
UNLISTED = -(2.0**40)  # The token is no likelier than any that has a figure.
UNKNOWN = -(2.0**41)


class Agreement(NamedTuple):
    kl: float  # from the golden's distribution to the port's, in nats: the mean over the positions
    top1: float  # the share of the positions at which both prefer the same token


def as_logits(key: str, given: Tensor, ours: Tensor, tokens: int | None = None) -> Tensor:
    """A port's tensor in the form of `ours`, if these are logits.

    Log-probabilities get back the offset that they lost. The port may leave out or mask the columns past the
    tokenizer's `tokens`, which only pad the matrix.
    """
    if not has_trait(key, Trait.LOGITS):
        return given
    ours = ours.cpu()
    if given.shape == ours.shape[-1:] and is_from_a_server(given):
        return _completed(given.to(ours.dtype), ours[-1])
    used = tokens if tokens and _lacks_padding(given, tokens, ours.shape[-1]) else None
    found = overlap(key, given if used is None else given[..., :used], ours[:, :used].shape)
    if found is None:
        return given
    theirs = found.values
    ours = ours[found.region]
    if _are_normalised(theirs) and not _are_normalised(ours):
        theirs = theirs + (ours[:, :used] - theirs).mean(-1, keepdim=True)
    elif used is None:
        return given
    return torch.cat((theirs.to(ours.dtype), ours[:, theirs.shape[-1] :]), -1)


def is_from_a_server(given: Tensor) -> bool:
    return given.ndim == 1 and bool((given == UNKNOWN).any())


def _completed(row: Tensor, ours: Tensor) -> Tensor:
    """A whole row of logits that is as far from `ours`, on average, as the server's few figures are."""
    is_listed = row > UNLISTED
    theirs = row + (ours - row)[is_listed].mean()
    at_most = torch.where(row == UNLISTED, ours.clamp(max=theirs[is_listed].min()), ours)
    gaps = torch.where(is_listed, theirs, at_most) - ours
    return ours + gaps * (len(row) / int(is_listed.sum())) ** 0.5


def _lacks_padding(given: Tensor, tokens: int, width: int) -> bool:
    if not given.ndim or not tokens <= given.shape[-1] <= width or tokens == width:
        return False
    return given.shape[-1] < width or bool((given[..., tokens:] <= MASKED).all())


def _are_normalised(rows: Tensor) -> bool:
    return bool((rows.float().logsumexp(-1).abs() < NORMALISED).all())


def are_log_probabilities(key: str, given: Tensor, ours: Tensor) -> bool:
    if not has_trait(key, Trait.LOGITS) or not given.ndim or not given.numel():
        return False
    width = ours.shape[-1]
    rows = given.reshape(-1, width) if given.numel() % width == 0 else given
    return _are_normalised(rows) and not _are_normalised(ours)


def log_probability_noise(key: str, given: Tensor, ours: Tensor, arithmetic: Arithmetic) -> float:
    """Log-probabilities are larger numbers than their logits, and so lose more when they are rounded."""
    if not are_log_probabilities(key, given, ours):
        return 0.0
    growth = ours.log_softmax(-1).square().mean(-1) / ours.square().mean(-1)
    return one_rounding(arithmetic, given.dtype) * float(growth.max())


def agreement(pairs: Iterable[tuple[Tensor, Tensor]]) -> Agreement | None:
    """Each pair is the port's logits and the golden's, [positions, V]."""
    divergences = []
    matches = []
    for theirs, ours in pairs:
        for their_row, our_row in zip(theirs, ours, strict=True):
            expected = our_row.double().log_softmax(-1)
            divergences.append(float(expected.exp() @ (expected - their_row.double().log_softmax(-1))))
            matches.append(bool(their_row.argmax() == our_row.argmax()))
    if not matches:
        return None
    return Agreement(max(sum(divergences) / len(matches), 0.0), sum(matches) / len(matches))
