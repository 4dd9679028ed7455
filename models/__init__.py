"""The models, as plain modules built from a config. Tensors in, tensors out: no file and no text."""

from .cohere_asr import CohereAsr, CohereAsrConfig, CohereDecoder
from .conformer import Conformer, ConformerConfig
from .decision2 import Decision2, Decision2Config, DecisionHead
from .llama import Llama, LlamaConfig
from .qwen3 import Qwen3, Qwen3Config

__all__ = [
    "CohereAsr",
    "CohereAsrConfig",
    "CohereDecoder",
    "Conformer",
    "ConformerConfig",
    "Decision2",
    "Decision2Config",
    "DecisionHead",
    "Llama",
    "LlamaConfig",
    "Qwen3",
    "Qwen3Config",
]
