"""The kinds of model: each head on any text backbone, and the speech model. Opens a source as one of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple

from refzoo.models import (
    CausalLM,
    CohereAsr,
    CohereAsrConfig,
    ConformerConfig,
    Decision2,
    Decision2Config,
    DecoderConfig,
    ModelConfig,
    ModelModule,
)
from refzoo.ops.errors import RefzooError

from .checkpoint import Config, Dialect
from .containers.folders import Folder
from .containers.sources import Gguf
from .dialects import cohere_folder, cohere_gguf, decision_gguf, decision_package, text_folder, text_gguf
from .families import FAMILIES, family_of

Task = Literal["text", "decision", "speech"]


class Tie(NamedTuple):
    """The two weights that `tie_word_embeddings` makes one."""

    head: str
    embedding: str
    follows_values: bool = False  # They are saved as one whenever they are equal, whatever the config says.


@dataclass(frozen=True, kw_only=True)
class Architecture(Generic[Config]):
    task: Task
    config: type[Config]
    build: Callable[[Config], ModelModule]
    folder: Dialect[Folder, Config]
    gguf: Dialect[Gguf, Config]
    tie: Tie | None = None
    quantiser: str = "llama-quantize {source} {target} {kind}"  # the command for the types that refzoo does not write


def _language_model(config: DecoderConfig) -> CausalLM:
    return family_of(config).language_model(config)


# The first dialect that recognises a file reads it. The publisher's Decision GGUF has its backbone's name, so
# that head stands first.
ARCHITECTURES: tuple[Architecture[Any], ...] = (
    Architecture(task="decision", config=Decision2Config, build=Decision2, folder=decision_package, gguf=decision_gguf),
    Architecture(
        task="text",
        config=DecoderConfig,
        build=_language_model,
        folder=text_folder,
        gguf=text_gguf,
        tie=Tie("lm_head.weight", "model.embed_tokens.weight"),
    ),
    Architecture(
        task="speech",
        config=CohereAsrConfig,
        build=CohereAsr,
        folder=cohere_folder,
        gguf=cohere_gguf,
        tie=Tie("proj_out.weight", "model.decoder.embed_tokens.weight", follows_values=True),
        quantiser="transcribe-quantize {source} {target} --quant {kind}  (llama-quantize does not know this model)",
    ),
)
TINY_ALIASES = {
    "decision": "decision2",
    "decision_2.0": "decision2",
    "qwen3.5": "qwen3_5",
    "qwen35": "qwen3_5",
    "qwen3_5_text": "qwen3_5",
    "cohere": "cohere_asr",
    "cohere_transcribe": "cohere_asr",
}


def tiny_configs() -> dict[str, ModelConfig]:
    """A small config for each `model_type`."""
    encoder = ConformerConfig(
        hidden_size=96, intermediate_size=384, num_hidden_layers=2, num_attention_heads=3, subsampling_conv_channels=16
    )
    speech = CohereAsrConfig(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=160,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=256,
        encoder=encoder,
    )
    decision = Decision2Config(backbone=FAMILIES["qwen3"].tiny, head_dim=96, score_bias={3: (0.25, -0.5, 0.25)})
    configs = [*(family.tiny for family in FAMILIES.values()), decision, speech]
    return {config.model_type: config for config in configs}


def architecture_of(config: ModelConfig) -> Architecture[ModelConfig]:
    for architecture in ARCHITECTURES:
        if isinstance(config, architecture.config):
            return architecture
    raise RefzooError(f"a {type(config).__name__} is not the config of a model that refzoo knows")


def architecture_named(model_type: str) -> Architecture[ModelConfig] | None:
    config = tiny_configs().get(model_type)
    return None if config is None else architecture_of(config)


def architecture_in(container: Gguf | Folder) -> Architecture[ModelConfig] | None:
    if isinstance(container, Gguf):
        return next((known for known in ARCHITECTURES if known.gguf.recognise(container)), None)
    return next((known for known in ARCHITECTURES if known.folder.recognise(container)), None)
