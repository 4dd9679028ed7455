"""The losses, in float32."""

import torch
from torch import Tensor
from torch.nn import functional as F

from refzoo.ops.norms import at_least_float32

IGNORED = -100


def decision_loss(
    logits: Tensor, targets: Tensor, teacher: Tensor | None = None, brier: float = 0.5, kl: float = 1.0
) -> Tensor:
    """The mean over questions of  −Σ y ln p  +  brier · Σ (p − y)²  +  kl · Σ t (ln t − ln p).

    `logits` [Q, options] are −inf on padding. `targets` are option indices [Q] or probabilities y
    [Q, options]. `teacher` holds the probabilities t, and zeros for a question that has none.
    """
    log_p = logits.to(at_least_float32(logits.dtype)).log_softmax(-1)
    p = log_p.exp()
    log_p = log_p.masked_fill(logits == -torch.inf, 0)  # On padding, 0 · −inf would be NaN.
    y = targets if targets.is_floating_point() else F.one_hot(targets, logits.shape[-1])
    terms = -y * log_p + brier * (p - y).square()
    if teacher is not None:
        terms = terms + kl * (torch.xlogy(teacher, teacher) - teacher * log_p)
    return terms.sum(-1).mean()


def next_token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean of −ln p over the labels [B, T] that are not −100. They line up with the ids; the shift is made here."""
    following = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    wide = logits.flatten(0, 1).to(at_least_float32(logits.dtype))
    return F.cross_entropy(wide, following.flatten(), ignore_index=IGNORED)
