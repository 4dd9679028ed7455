"""`ops/experts.py` for one token a row.

Which experts run is known only once the router has, so the program stops there and Python chooses. Each expert is
a short program of its own, which is translated when the expert is first chosen.
"""

from typing import NamedTuple

from torch import Tensor, nn

from refzoo.ops.experts import ExpertList, Experts, TopK

from ...snapshot import Snapshot
from ..fusion import Fusion
from ..program import Program
from ..restated import DIGESTS


class FusedExpert(NamedTuple):
    snapshot: Snapshot  # of the expert, when it was translated
    program: Program
    y: Tensor  # [1, D]


class SharedExpert(NamedTuple):
    y: Tensor  # [B, D]
    gate: Tensor  # [B, 1], before its sigmoid


def _shared_expert(fusion: Fusion, mlp: Experts, x: Tensor) -> SharedExpert:
    fusion.exact(mlp.routed, nn.Identity)
    y = fusion.gated_feed_forward(mlp.shared_expert, x, "shared")
    gate = fusion.linear(mlp.shared_expert_gate, x, "shared expert's gate")
    fusion.need(y.shape == x.shape and gate.shape[1] == 1, mlp.shared_expert, "does not fit its neighbours' widths")
    return SharedExpert(y, gate)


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
        self.shared = _shared_expert(fusion, mlp, x) if mlp.has_shared_expert else None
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
        if self.shared:
            self.residual.addcmul_(self.shared.y, self.shared.gate.sigmoid())

    def _expert(self, number: int) -> FusedExpert:
        if number not in self.fused or not self.fused[number].snapshot.holds():
            self.fused[number] = self._translate(number)
        return self.fused[number]

    def _translate(self, number: int) -> FusedExpert:
        module = self.modules[number]
        fusion = self.fusion.for_one_row()
        fusion.admit(module, f"{fusion.path_of(self.experts)}.{number}")
        y = fusion.gated_feed_forward(module, self.input)
        fusion.need(y.shape == self.input.shape, module, "does not fit its neighbours' widths")
        return FusedExpert(Snapshot(module, fusion.code), fusion.program, y)


def feed_forward(fusion: Fusion, module: nn.Module, x: Tensor, residual: Tensor) -> None:
    """A mixture of experts, or else a dense feed-forward."""
    if isinstance(module, Experts):
        fusion.pause_for(Routing(fusion, module, x, residual))
    else:
        fusion.gated_feed_forward(module, x, residual=residual)


DIGESTS["refzoo.ops.experts"] = "188a3f250b54f1a1"
