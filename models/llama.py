"""Llama: the network of `qwen3.py`, without the norm on each query and key head."""

from dataclasses import dataclass
from typing import ClassVar

from refzoo.ops import RopeConfig

from .qwen3 import Qwen3, Qwen3Config


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(Qwen3Config):
    max_position_embeddings: int = 2048
    rope: RopeConfig = RopeConfig(base=10_000.0)

    model_type: ClassVar[str] = "llama"
    qk_norm: ClassVar[bool] = False


class Llama(Qwen3):
    """Token ids [B, T] to logits [B, T, V], built from a `LlamaConfig`."""
