"""The losses, in float32."""

import torch
from torch import Tensor
from torch.nn import functional as F

from refzoo.ops.norms import at_least_float32

IGNORED = -100


def decision_loss(
    logits: Tensor,
    targets: Tensor,
    teacher: Tensor | None = None,
    brier: float = 0.5,
    kl: float = 1.0,
    weights: Tensor | None = None,
) -> Tensor:
    """The mean over questions of  −Σ y ln p  +  brier · Σ (p − y)²  +  kl · Σ t (ln t − ln p).

    `logits` [Q, options] are −inf on padding. `targets` are option indices [Q] or probabilities y
    [Q, options]. `teacher` holds the probabilities t, and zeros for a question that has none.
    With `weights` [Q], the mean is a weighted one.
    """
    log_p = logits.to(at_least_float32(logits.dtype)).log_softmax(-1)
    p = log_p.exp()
    log_p = log_p.masked_fill(logits == -torch.inf, 0)  # On padding, 0 · −inf would be NaN.
    y = targets if targets.is_floating_point() else F.one_hot(targets, logits.shape[-1])
    terms = -y * log_p + brier * (p - y).square()
    if teacher is not None:
        terms = terms + kl * (torch.xlogy(teacher, teacher) - teacher * log_p)
    if weights is None:
        return terms.sum(-1).mean()
    return (terms.sum(-1) * weights).sum() / weights.sum()


def next_token_loss(logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean of −ln p over the labels [B, T] that are not −100. They line up with the ids; the shift is made here.

    With `weights` [B], each token counts as often as its row's weight says.
    """
    following = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    wide = logits.flatten(0, 1).to(at_least_float32(logits.dtype))
    if weights is None:
        return F.cross_entropy(wide, following.flatten(), ignore_index=IGNORED)
    terms = F.cross_entropy(wide, following.flatten(), ignore_index=IGNORED, reduction="none")
    counted = (following != IGNORED) * weights[:, None]
    return (terms * counted.flatten()).sum() / counted.sum()
