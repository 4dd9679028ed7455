"""`ops/experts.py` for one token a row.

Which experts run is known only once the router has, so the program stops there and Python chooses. Each expert is
a short program of its own, which is translated when the expert is first chosen.
"""

from typing import NamedTuple

from torch import Tensor, nn

from refzoo.fast.cpu.program import Program
from refzoo.fast.snapshot import Snapshot
from refzoo.ops.experts import ExpertList, Experts, TopK

from .fusion import Fusion


class FusedExpert(NamedTuple):
    snapshot: Snapshot  # of the expert, when it was translated
    program: Program
    y: Tensor  # [1, D]


class Routing:
    """Adds the chosen experts' weighted outputs to `residual`."""

    def __init__(self, fusion: Fusion, module: nn.Module, x: Tensor, residual: Tensor) -> None:
        mlp = fusion.exact(module, Experts)
        fusion.exact(mlp.chosen_weights, nn.Identity)
        self.fusion = fusion
        self.normalise = mlp.normalise
        self.used = fusion.exact(mlp.chosen, TopK).count
        self.experts = fusion.exact(mlp.experts, ExpertList)
        self.modules = list(self.experts)
        self.logits = fusion.linear(mlp.gate, x, "router")
        fusion.need(self.logits.shape[1] == len(self.modules), mlp.gate, "does not fit the number of experts")
        self.residual = residual
        self.has_shared_expert = mlp.has_shared_expert
        if mlp.has_shared_expert:
            fusion.exact(mlp.routed, nn.Identity)
            self.shared = fusion.gated_feed_forward(mlp.shared_expert, x, "shared")
            self.shared_gate = fusion.linear(mlp.shared_expert_gate, x, "shared expert's gate")
        self.rows = list(zip(x.split(1), residual.split(1), strict=True))
        self.input = fusion.for_one_row().buffer("expert's input", x.shape[1])
        self.fused: dict[int, FusedExpert] = {}

    def __call__(self) -> None:
        chosen = self.logits.topk(self.used).indices
        weights = self.logits.softmax(-1).gather(-1, chosen)
        if self.normalise:
            weights = weights / weights.sum(-1, keepdim=True)
        for (x, residual), numbers, shares in zip(self.rows, chosen.tolist(), weights.tolist(), strict=True):
            self.input.copy_(x)
            for number, share in zip(numbers, shares, strict=True):
                expert = self._expert(number)
                expert.program.run()
                residual.add_(expert.y, alpha=share)
        if self.has_shared_expert:
            self.residual.addcmul_(self.shared, self.shared_gate.sigmoid())

    def _expert(self, number: int) -> FusedExpert:
        if number not in self.fused or not self.fused[number].snapshot.holds():
            module = self.modules[number]
            fusion = self.fusion.for_one_row()
            fusion.admit(module, f"{fusion.paths[self.experts]}.{number}")
            y = fusion.gated_feed_forward(module, self.input)
            self.fused[number] = FusedExpert(Snapshot(module, is_whole=False), fusion.program, y)
        return self.fused[number]


def feed_forward(fusion: Fusion, module: nn.Module, x: Tensor, residual: Tensor) -> None:
    """A mixture of experts, or else a dense feed-forward."""
    if isinstance(module, Experts):
        fusion.pause_for(Routing(fusion, module, x, residual))
    else:
        fusion.gated_feed_forward(module, x, residual=residual)
