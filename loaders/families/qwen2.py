"""Qwen2 and Qwen2.5 in files."""

from dataclasses import dataclass
from typing import Any

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.dialects.text.family import TINY_SIZES, Family
from refzoo.loaders.dialects.text.folder_keys import FolderKeys
from refzoo.loaders.dialects.text.gguf_keys import BLOCK_ROWS, GgufKeys
from refzoo.models import DecoderConfig, Qwen2, Qwen2Config

from .qwen3 import WINDOWS


@dataclass(frozen=True, kw_only=True)
class Qwen2Folder(FolderKeys):
    def shared_fields(self, settings: Settings, kind: type[DecoderConfig]) -> dict[str, Any]:
        """Where a config says `attention_bias`, it means those on Q, K and V, which are always there."""
        return super().shared_fields(settings, kind) | {"attention_bias": False}


TINY_EVEN_SIZES: dict[str, Any] = TINY_SIZES | {"head_dim": 32}  # llama.cpp needs the heads to fill the width.
FAMILY = Family(
    config=Qwen2Config,
    language_model=Qwen2,
    folder=Qwen2Folder(class_prefix="Qwen2", windows=WINDOWS, ignored=("mlp_bias",)),
    gguf=GgufKeys(architecture="qwen2", applies_biases=False, applies_rope_factors=False, needs_even_heads=True),
    block_rows=lambda config: BLOCK_ROWS,
    tiny=Qwen2Config(**TINY_EVEN_SIZES, tie_word_embeddings=True),
)
