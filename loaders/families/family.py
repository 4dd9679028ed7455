"""The record that says all that refzoo needs to know about a family of text backbones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from refzoo.models import CausalLM, DecoderConfig

from ..dialects.folder_keys import FolderKeys
from ..dialects.gguf_keys import GgufKeys
from ..dialects.tables import Row, Rows, within

Config = TypeVar("Config", bound=DecoderConfig)
# Rows of 256 values let every block type be used, and the sizes differ so that a swap of two shows.
TINY_SIZES: dict[str, Any] = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 8192,
}
TINY_EXPERTS: dict[str, Any] = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 64}


class DecisionNames(NamedTuple):
    """What other programs call a Decision 2.0 model on one backbone."""

    package: str  # the start of `architecture` in decision_config.json
    gguf: str | None  # upstream llama.cpp's architecture; with None, the publisher's dialect is written
    known_by: str | None = None  # a key that tells an upstream file on this backbone, whatever its architecture
    pre_tokenizers: Mapping[str, str] = {}  # from a wrong name in the published GGUFs to the packages' own


@dataclass(frozen=True, kw_only=True)
class Family(Generic[Config]):
    config: type[Config]  # Its `model_type` is the family's name, here and on the hub.
    folder: FolderKeys
    gguf: GgufKeys
    block_rows: Callable[[Config], Rows]  # a block's tensors in a GGUF
    tiny: Config
    final_norm_row: Row = Row("output_norm")
    language_model: type[CausalLM] = CausalLM
    decision_names: DecisionNames | None = None  # None where no other program has that head on this backbone

    def backbone_rows(self, config: Config) -> dict[str, str | Row]:
        return {
            "model.embed_tokens": "token_embd",
            "model.norm": self.final_norm_row,
            **within("model.layers.{}.", "blk.{}.", self.block_rows(config)),
        }
