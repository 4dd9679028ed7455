"""The name that tells a checkpoint of this very run from one of another model, other rows or other settings.

Users keep checkpoints across releases, so the name of a run must never change.
"""

import hashlib
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from typing import NamedTuple

from torch import Tensor, nn

from ..fast.packed import Packed
from ..model import AnyModel
from .recipe import Recipe

# These fields of the configs are always part of a name. Any other is only where it is not at its default.
ALWAYS_NAMED = frozenset(
    """
    attention_bias attention_dropout attention_factor backbone base beta_fast beta_slow conv_kernel_size dither
    encoder factor factors head_dim hidden_act hidden_size high intermediate_size languages layer_norm_eps llama3 low
    max_input_tokens max_options max_position_embeddings mlp_bias num_attention_heads num_hidden_layers
    num_key_value_heads num_mel_bins original_context pairing rms_norm_eps rope scale score_bias
    subsampling_conv_channels temperatures tie_word_embeddings truncate vocab_size width yarn
    """.split()  # noqa: SIM905
)
SAMPLED_VALUES = 4096


class RunName(NamedTuple):
    short: str  # covers the settings, the rows and the start of each dense weight; version 0.1 wrote only this
    weights: str  # covers every value of every weight

    def __str__(self) -> str:
        return f"{self.short}-{self.weights}"


def name_run(model: AnyModel, identities: Iterable[object], recipe: Recipe, *loss_weights: object) -> RunName:
    """`identities` are those of the examples, and of whatever else this run has that most have not."""
    described = f"({recipe.result_settings()!r}, {_described(model.config)}, {loss_weights!r})"
    digest = hashlib.sha256(described.encode())
    for weight in model.module.parameters():
        digest.update(weight.detach().flatten()[:SAMPLED_VALUES].cpu().numpy().tobytes())
    for identity in identities:
        digest.update(repr(identity).encode())
    checksum = 0
    for values in _all_values(model.module):
        checksum = zlib.crc32(values.detach().cpu().contiguous().numpy().data, checksum)
    return RunName(digest.hexdigest()[:10], f"{checksum:08x}")


def _described(value: object) -> str:
    """As `repr`, but a field that a later release adds to a config changes nothing until it is used."""
    if not is_dataclass(value):
        return repr(value)
    parts = [
        f"{field.name}={_described(vars(value)[field.name])}"
        for field in fields(value)
        if field.name in ALWAYS_NAMED or vars(value)[field.name] != field.default
    ]
    return f"{type(value).__qualname__}({', '.join(parts)})"


def _all_values(root: nn.Module) -> Iterator[Tensor]:
    """A packed weight counts by its values, since its layout depends on the device."""
    yield from root.parameters()
    yield from root.buffers()
    for matrix in dict.fromkeys(module.matrix for module in root.modules() if isinstance(module, Packed)):
        for _, piece in matrix.pieces():
            yield piece
