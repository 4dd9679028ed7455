"""Mistral: Llama's network, in which attention may see only a window of the latest tokens."""

from dataclasses import dataclass
from typing import ClassVar

from .llama import Llama, LlamaConfig


@dataclass(frozen=True, kw_only=True)
class MistralConfig(LlamaConfig):
    max_position_embeddings: int = 131_072

    model_type: ClassVar[str] = "mistral"


class Mistral(Llama):
    """Token ids [B, T] to logits [B, T, V], built from a `MistralConfig`."""
