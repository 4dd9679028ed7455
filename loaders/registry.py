"""The kinds of model: each head on any text backbone, and the speech model. Opens a source as one of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, get_args

from refzoo.models import (
    CausalLM,
    Classifier,
    ClassifierConfig,
    CohereAsr,
    CohereAsrConfig,
    ConformerConfig,
    Decision2,
    Decision2Config,
    DecoderConfig,
    Embedder,
    EmbedderConfig,
    ModelConfig,
    ModelModule,
    Reranker,
    RerankerConfig,
)
from refzoo.ops.errors import RefzooError

from .checkpoint import Config, Dialect
from .containers.folders import Folder
from .containers.sources import Gguf
from .dialects.cohere import cohere_folder, cohere_gguf
from .dialects.heads import (
    classifier_folder,
    classifier_gguf,
    decision_gguf,
    decision_package,
    embedder_folder,
    embedder_gguf,
    reranker_folder,
    reranker_gguf,
)
from .dialects.text import text_folder, text_gguf
from .families import FAMILIES, family_of

Task = Literal["text", "decision", "embedding", "rerank", "classification", "speech"]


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
    lost_in_gguf: Callable[[Config], list[str]] = lambda config: []  # what no GGUF can say of such a model
    also_reads: tuple[Task, ...] = ()  # the tasks whose files can be opened for this one, if the user says so
    takes_text_adapters: bool = True  # whether an adapter that was made for its backbone's language model fits
    tie: Tie | None = None
    # The command that quantises such a file by hand, where the usual builds of a tool can.
    quantiser: str | None = "llama-quantize {options}{source} {target} {kind}"


def _language_model(config: DecoderConfig) -> CausalLM:
    return family_of(config).language_model(config)


# The first dialect that recognises a file reads it. A head's file has its backbone's name, so the heads stand first.
ARCHITECTURES: tuple[Architecture[Any], ...] = (
    Architecture(
        task="decision",
        config=Decision2Config,
        build=Decision2,
        folder=decision_package,
        gguf=decision_gguf,
        lost_in_gguf=lambda config: text_gguf.lost_maths(config.backbone),
        takes_text_adapters=False,
        quantiser=None,
    ),
    Architecture(
        task="rerank",
        config=RerankerConfig,
        build=Reranker,
        folder=reranker_folder,
        gguf=reranker_gguf,
        lost_in_gguf=reranker_gguf.lost_maths,
        also_reads=("text", "classification"),
    ),
    Architecture(
        task="classification",
        config=ClassifierConfig,
        build=Classifier,
        folder=classifier_folder,
        gguf=classifier_gguf,
        lost_in_gguf=classifier_gguf.lost_maths,
    ),
    Architecture(
        task="embedding",
        config=EmbedderConfig,
        build=Embedder,
        folder=embedder_folder,
        gguf=embedder_gguf,
        lost_in_gguf=embedder_gguf.lost_maths,
        also_reads=("text",),
    ),
    Architecture(
        task="text",
        config=DecoderConfig,
        build=_language_model,
        folder=text_folder,
        gguf=text_gguf,
        lost_in_gguf=text_gguf.lost_maths,
        also_reads=("embedding", "rerank"),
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
    backbone = FAMILIES["qwen3"].tiny
    configs: list[ModelConfig] = [
        *(family.tiny for family in FAMILIES.values()),
        Decision2Config(backbone=backbone, head_dim=96, score_bias={3: (0.25, -0.5, 0.25)}),
        EmbedderConfig(backbone=backbone),
        RerankerConfig(backbone=backbone),
        ClassifierConfig(backbone=backbone, labels=("negative", "neutral", "positive")),
        speech,
    ]
    return {config.model_type: config for config in configs}


def architecture_of(config: ModelConfig) -> Architecture[ModelConfig]:
    for architecture in ARCHITECTURES:
        if isinstance(config, architecture.config):
            return architecture
    raise RefzooError(f"a {type(config).__name__} is not the config of a model that refzoo knows")


def architecture_for(task: str) -> Architecture[ModelConfig]:
    for architecture in ARCHITECTURES:
        if architecture.task == task:
            return architecture
    raise RefzooError(f"the task must be one of {', '.join(get_args(Task))}, not {task!r}")


def architecture_in(container: Gguf | Folder) -> Architecture[ModelConfig] | None:
    if isinstance(container, Gguf):
        return next((known for known in ARCHITECTURES if known.gguf.recognise(container)), None)
    return next((known for known in ARCHITECTURES if known.folder.recognise(container)), None)
