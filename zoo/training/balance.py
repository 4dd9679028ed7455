"""The loss that keeps a mixture of experts from sending all its tokens to a few of them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from refzoo.models import ModelConfig, backbone_of
from refzoo.models.decoder import ExpertsConfig
from refzoo.ops import Experts
from refzoo.ops.errors import require
from refzoo.ops.norms import at_least_float32

from ..arguments import require_count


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


@contextmanager
def router_logits(module: nn.Module) -> Iterator[list[Tensor]]:
    """Collects the logits [B, T, E] of each router that runs. Unlike those of `capture`, they keep their gradient.

    Call `backward` after the block, since gradient checkpointing would run the routers again.
    """
    seen: list[Tensor] = []
    with ExitStack() as stack:
        for mixture in _mixtures(module):
            stack.enter_context(mixture.gate.register_forward_hook(lambda gate, inputs, logits: seen.append(logits)))
        yield seen


def balanced_config(config: ModelConfig) -> ExpertsConfig | None:
    """The backbone's config, if it has experts and its balance loss has a weight."""
    backbone = backbone_of(config)
    return backbone if isinstance(backbone, ExpertsConfig) and backbone.router_aux_loss_coef else None


def trained_expert_weights(module: nn.Module) -> list[nn.Parameter]:
    """Those that a batch leaves out if none of its tokens chooses their expert."""
    weights = (weight for mixture in _mixtures(module) for weight in mixture.experts.parameters())
    return [weight for weight in weights if weight.requires_grad]


def _mixtures(module: nn.Module) -> list[Experts]:
    return [part for part in module.modules() if isinstance(part, Experts)]
