"""Mistakes in a mixture of experts: in the routing, the experts' weights and the shared expert."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from refzoo.goldens.record.runs import Run
from refzoo.ops import Experts
from refzoo.ops.experts import ExpertList, TopK

from .mistake import Mistake, Site, changed

Weigh = Callable[[Tensor, Tensor], Tensor]
COUNTS = (*range(1, 11), 16)


def _weighted_by(weigh: Weigh) -> Callable[..., Tensor]:
    """`weigh` gives the weights [B, T, k], from the chosen experts' logits and their shares of the whole softmax."""

    def wrong(site: Site[Experts, None], x: Tensor) -> Tensor:
        weights = []

        def note(module: nn.Module, inputs: tuple[Tensor], chosen: Tensor) -> None:
            (logits,) = inputs
            weights.append(weigh(logits.gather(-1, chosen), logits.softmax(-1).gather(-1, chosen)))

        noting = site.module.chosen.register_forward_hook(note)
        replacing = site.module.chosen_weights.register_forward_pre_hook(lambda module, inputs: weights.pop())
        with noting, replacing:
            return site.right(x)

    return wrong


def _to_sum_of_one(values: Tensor) -> Tensor:
    return values / values.sum(-1, keepdim=True)


def _other_count(site: Site[TopK, int], logits: Tensor) -> Tensor:
    with changed(site.module, count=min(site.value, logits.shape[-1])):
        return site.right(logits)


def _halves_swapped(site: Site[ExpertList, None], *arguments: Tensor) -> Tensor:
    with ExitStack() as stack:
        for expert in site.module:
            stack.enter_context(changed(expert, gate_proj=expert.up_proj, up_proj=expert.gate_proj))
        return site.right(*arguments)


def _shared_gate_at(logit: float) -> Callable[..., Tensor]:
    """The gate's projection itself is right, so its output is replaced only after every other hook has seen it."""

    def replace(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return torch.full_like(output, logit)

    def wrong(site: Site[Experts, None], x: Tensor) -> Tensor:
        with site.module.shared_expert_gate.register_forward_hook(replace):
            return site.right(x)

    return wrong


def _shares(run: Run, module: nn.Module) -> bool:
    return isinstance(module, Experts) and module.has_shared_expert


WEIGHTS: dict[str, Weigh] = {
    "routing weights that are not normalised to sum to 1 (norm_topk_prob, which a GGUF implies)": (
        lambda logits, shares: shares
    ),
    "routing weights normalised, as by a softmax over the chosen experts only, though norm_topk_prob is false": (
        lambda logits, shares: logits.softmax(-1)
    ),
    "the router's raw logits as weights": lambda logits, shares: logits,
    "the router's logits divided by their sum as weights, with no softmax": lambda logits, _: _to_sum_of_one(logits),
    "routing weights normalised by a second softmax, in place of their sum": lambda logits, shares: shares.softmax(-1),
}
MISTAKES = (
    *(Mistake(cause, Experts, _weighted_by(weigh)) for cause, weigh in WEIGHTS.items()),
    Mistake("a top-k of {} in the router", TopK, _other_count, COUNTS),
    Mistake("the gate and up halves of each expert swapped", ExpertList, _halves_swapped),
    Mistake("the shared expert left out", Experts, _shared_gate_at(-torch.inf), only_if=_shares),
    Mistake("the shared expert without its sigmoid gate", Experts, _shared_gate_at(torch.inf), only_if=_shares),
)
