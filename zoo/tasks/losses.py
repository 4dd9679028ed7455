"""The losses, in float32. The balance loss keeps a mixture of experts from sending all its tokens to a few."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.arguments import require_count
from refzoo.ops import Experts
from refzoo.ops.errors import require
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


class Routing(NamedTuple):
    """Sums over rows, of which there is one for each token in each sparse layer."""

    choices: Tensor  # [E]: how many rows chose each expert
    probabilities: Tensor  # [E]: the sum of the router's p for each expert
    used: int  # experts that a row chooses

    def balance_loss(self, all_choices: Tensor | None = None) -> Tensor:
        """Where these rows are a part of a batch whose `choices` are `all_choices`, it is their term of its loss."""
        choices = self.choices if all_choices is None else all_choices
        rows = choices.sum() // self.used
        return len(choices) * (choices / rows * self.probabilities / rows).sum()


def summed_routing(router_logits: Sequence[Tensor], used: int, real: Tensor | None = None) -> Routing:
    choices = []
    probabilities = []
    device = router_logits[0].device if real is None else real.device
    for own_logits in router_logits:
        logits = own_logits.to(device)
        rows = logits.flatten(0, -2) if real is None else logits[real.bool()]
        choices.append(rows.topk(used).indices.flatten().bincount(minlength=rows.shape[-1]))
        probabilities.append(rows.softmax(-1, dtype=at_least_float32(rows.dtype)).sum(0))
    return Routing(torch.stack(choices).sum(0), torch.stack(probabilities).sum(0), used)


def balance_loss(router_logits: Sequence[Tensor], used: int, real: Tensor | None = None) -> Tensor:
    """E · Σ f_e P_e, before its coefficient. Even routing gives `used`, the number of experts that a token chooses.

    `router_logits` are each sparse layer's [B, T, E], and `real` [B, T] is False on padding. Over the real tokens of
    all the layers, f_e is the share that chose expert e, and P_e the mean of its probability. Only P has a gradient.
    """
    require(len(router_logits), "there are no router logits; run a model with experts inside refzoo.router_logits")
    used = require_count("used", used)
    for logits in router_logits:
        require(logits.ndim > 1 and used <= logits.shape[-1], f"give a list of [B, T, E], with E at least {used}")
        fits = real is None or real.shape == logits.shape[:-1]
        require(fits, f"real must be {list(logits.shape[:-1])}, with a value for each token")
    return summed_routing(router_logits, used, real).balance_loss()


def trained_expert_weights(module: nn.Module) -> list[nn.Parameter]:
    """Those that a batch leaves out if none of its tokens chooses their expert."""
    mixtures = (part for part in module.modules() if isinstance(part, Experts))
    weights = (weight for mixture in mixtures for weight in mixture.experts.parameters())
    return [weight for weight in weights if weight.requires_grad]
