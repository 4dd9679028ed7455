"""Qwen2 and Qwen2.5: the network of `qwen3.py`, with biases on Q, K and V in place of the norms on their heads."""

from dataclasses import dataclass
from typing import ClassVar

from refzoo.ops.errors import require

from .qwen3 import Qwen3, Qwen3Config


@dataclass(frozen=True, kw_only=True)
class Qwen2Config(Qwen3Config):
    model_type: ClassVar[str] = "qwen2"
    qk_norm: ClassVar[bool] = False
    qkv_bias: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.attention_bias, "Qwen2 always has biases on Q, K and V, and never one on attention's output")


class Qwen2(Qwen3):
    """Token ids [B, T] to logits [B, T, V], built from a `Qwen2Config`."""
