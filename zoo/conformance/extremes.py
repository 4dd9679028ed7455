"""Edits that take a random model's values to where a trained model's are, and where naive arithmetic fails."""

from collections.abc import Iterator

from torch import Tensor, nn

from refzoo.models import CausalLM
from refzoo.ops import Attention, GatedFeedForward, OffsetRMSNorm

SCORE_GAIN = 40  # The scores of a random model are about 1, and float32's exp ends at 88.
GATE_GAIN = 45
OUTLIERS = {5: 3000.0, 22: -1200.0}  # by channel
SMALL = 0.02
ZERO_TOKEN = 7  # The inputs of a model with small values have this token, whose embedding is zeros.


def large_scores(module: CausalLM) -> None:
    """Each query is its own token's key, which so wins by far. Rounding would decide between large random scores."""
    head_dim = module.config.head_dim
    for attention in _attentions(module):
        parts = dict(attention.named_children())
        for of_queries, of_key in zip(parts["q_proj"].parameters(), parts["k_proj"].parameters(), strict=True):
            of_queries.unflatten(0, (-1, head_dim)).copy_(of_key)  # The model has one key head.
        last = parts.get("q_norm", parts["q_proj"])  # A norm would undo a larger projection.
        _scale(last, SCORE_GAIN)


def large_gates(module: CausalLM) -> None:
    for part in module.modules():
        if isinstance(part, GatedFeedForward):
            _scale(part.gate_proj, GATE_GAIN)
            _scale(part.down_proj, 1 / GATE_GAIN)


def outliers(module: CausalLM) -> None:
    """As in a trained model, the norms' weights take the outliers out again, and bring the rest back up."""
    table = module.model.embed_tokens.weight
    for channel, value in OUTLIERS.items():
        table[:, channel] += value
    root_mean_square = float(table.square().mean().sqrt())
    table[:, [channel for channel in range(table.shape[1]) if channel not in OUTLIERS]] *= table.shape[1] ** 0.5
    for norm in _stream_norms(module):
        gains = table.new_full(table.shape[1:], root_mean_square)
        for channel, value in OUTLIERS.items():
            gains[channel] /= abs(value)
        _scale(norm, gains)


def large_embedding(module: CausalLM) -> None:
    """The blocks then add less than the residual stream holds, so one's rounding is not magnified by the next."""
    table = module.model.embed_tokens.weight
    table *= table.shape[1] ** 0.5


def small_values(module: CausalLM) -> None:
    table = module.model.embed_tokens.weight
    table *= SMALL
    table[ZERO_TOKEN] = 0


def _attentions(module: CausalLM) -> Iterator[nn.Module]:
    return (part for part in module.modules() if any(isinstance(child, Attention) for child in part.children()))


def _stream_norms(module: CausalLM) -> Iterator[nn.Module]:
    yield module.model.norm
    for block in module.model.layers:
        yield from (child for child in block.children() if type(child) is type(module.model.norm))


def _scale(module: nn.Module, gain: float | Tensor) -> None:
    offset = 1.0 if isinstance(module, OffsetRMSNorm) else 0.0
    for weight in module.parameters():
        weight.copy_((weight + offset) * gain - offset)
