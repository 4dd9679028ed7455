"""Mistakes in Qwen3.5's gated attention."""

from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.models.qwen3_5 import GatedAttention

from .mistake import Mistake, Site


def _two_halves(site: Site[GatedAttention, None], *arguments: object) -> Tensor:
    """The projection itself is right, so its output is reordered only after every other hook has seen it."""

    def interleave(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return output.unflatten(-1, (2, -1, site.module.head_dim)).transpose(-3, -2).flatten(-3)

    with site.module.q_proj.register_forward_hook(interleave):
        return site.right(*arguments)


def _silu_gate(site: Site[nn.Sigmoid, None], x: Tensor) -> Tensor:
    return F.silu(x)


MISTAKES = (
    Mistake(
        "queries and gates taken as the two halves of q_proj, where each head has its query and then its gate",
        GatedAttention,
        _two_halves,
    ),
    Mistake("SiLU as attention's gate, in place of the sigmoid", nn.Sigmoid, _silu_gate, paths=r"self_attn\.gate$"),
)
