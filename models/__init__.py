"""The models, as plain modules built from a config. Tensors in, tensors out: no file and no text."""

from .classifier import Classifier, ClassifierConfig
from .cohere_asr import CohereAsr, CohereAsrConfig, CohereDecoder
from .conformer import Conformer, ConformerConfig
from .decision2 import Decision2, Decision2Config, DecisionHead
from .decoder import CausalLM, Decoder, DecoderConfig
from .embedder import Embedder, EmbedderConfig
from .heads import HeadConfig
from .llama import Llama, LlamaConfig
from .mistral import Mistral, MistralConfig
from .qwen2 import Qwen2, Qwen2Config
from .qwen3 import Qwen3, Qwen3Config
from .qwen3_5 import Qwen3_5, Qwen3_5Config
from .qwen3_5_moe import Qwen3_5Moe, Qwen3_5MoeConfig
from .qwen3_moe import Qwen3Moe, Qwen3MoeConfig
from .reranker import Reranker, RerankerConfig

ModelConfig = DecoderConfig | Decision2Config | EmbedderConfig | ClassifierConfig | RerankerConfig | CohereAsrConfig
Pooled = Embedder | Classifier | Reranker  # those that make one vector of a whole text
ModelModule = CausalLM | Decision2 | Pooled | CohereAsr
Decodable = CausalLM | CohereAsr  # those that make a token at a time
TiedConfig = DecoderConfig | CohereAsrConfig  # those with `tie_word_embeddings`


def backbone_of(config: ModelConfig) -> DecoderConfig | None:
    """The config of the model's text backbone, if it has one."""
    if isinstance(config, HeadConfig):
        return config.backbone
    return config if isinstance(config, DecoderConfig) else None


__all__ = [
    "CausalLM",
    "Classifier",
    "ClassifierConfig",
    "CohereAsr",
    "CohereAsrConfig",
    "CohereDecoder",
    "Conformer",
    "ConformerConfig",
    "Decision2",
    "Decision2Config",
    "DecisionHead",
    "Decoder",
    "DecoderConfig",
    "Embedder",
    "EmbedderConfig",
    "Llama",
    "LlamaConfig",
    "Mistral",
    "MistralConfig",
    "Qwen2",
    "Qwen2Config",
    "Qwen3",
    "Qwen3Config",
    "Qwen3Moe",
    "Qwen3MoeConfig",
    "Qwen3_5",
    "Qwen3_5Config",
    "Qwen3_5Moe",
    "Qwen3_5MoeConfig",
    "Reranker",
    "RerankerConfig",
]
