"""A mixture of experts: many small feed-forwards, of which a router sends each token to a few."""

import torch
from torch import Tensor, nn

from .devices import run_where_it_lies
from .feed_forward import GatedFeedForward
from .norms import at_least_float32


class TopK(nn.Module):
    """The indices of the `count` largest values on the last axis, the largest first."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, values: Tensor) -> Tensor:
        return values.topk(self.count).indices

    def extra_repr(self) -> str:
        return str(self.count)


class ExpertList(nn.ModuleList):
    """x [B, T, D] and each token's `chosen` experts [B, T, k], to those experts' outputs [B, T, k, D].

    An expert runs once, on the rows [n, D] of the tokens that chose it. If none did, it does not run.
    """

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        choices = chosen.flatten()
        by_expert = choices.argsort(stable=True)
        counts = {number: count for number, count in enumerate(choices.bincount().tolist()) if count}
        tokens = by_expert // chosen.shape[-1]
        inputs = x.flatten(0, -2)[tokens].split(list(counts.values()))
        outputs = torch.cat([self[number](rows) for number, rows in zip(counts, inputs, strict=True)])
        return outputs[by_expert.argsort()].unflatten(0, chosen.shape)


class Experts(nn.Module):
    """Σ p_e · expert_e(x) over the `used` likeliest of `count` experts, with p = softmax(gate(x)) over them all.

    With `normalise`, the chosen p are scaled to sum to 1. With `shared_inner`, every token also goes through a
    shared expert of that width, which is weighted by a sigmoid of its own.
    """

    def __init__(
        self, width: int, inner: int, count: int, used: int, normalise: bool = True, shared_inner: int | None = None
    ) -> None:
        super().__init__()
        self.normalise = normalise
        self.has_shared_expert = shared_inner is not None
        self.gate = nn.Linear(width, count, bias=False)  # the router, whose logits are [B, T, count]
        self.chosen = TopK(used)
        self.chosen_weights = nn.Identity()  # This names the p [B, T, k] of the chosen experts.
        self.experts = ExpertList(GatedFeedForward(width, inner) for _ in range(count))
        if shared_inner is not None:
            self.routed = nn.Identity()  # This names the sum over the chosen experts.
            self.shared_expert = GatedFeedForward(width, shared_inner)
            self.shared_expert_gate = nn.Linear(width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.gate(x)
        chosen = self.chosen(logits)
        weights = logits.softmax(-1, dtype=at_least_float32(logits.dtype)).gather(-1, chosen)
        if self.normalise:
            weights = weights / weights.sum(-1, keepdim=True)
        weights = self.chosen_weights(weights.to(x.dtype))
        y = (weights[..., None] * run_where_it_lies(self.experts, x, chosen)).sum(-2)
        if self.has_shared_expert:
            y = self.routed(y) + self.shared_expert(x) * self.shared_expert_gate(x).sigmoid()
        return y
