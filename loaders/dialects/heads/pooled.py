"""What the dialects of embedders, classifiers and rerankers share. Each first reads its file as a language model."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from refzoo.loaders.checkpoint import Checkpoint, Export, Weights, set_aside
from refzoo.loaders.containers.sources import Gguf
from refzoo.loaders.dialects.gguf_model import entries
from refzoo.loaders.dialects.text import text_gguf
from refzoo.loaders.dialects.text.family import family_of
from refzoo.models import ClassifierConfig, DecoderConfig, EmbedderConfig, RerankerConfig
from refzoo.models.heads import PooledConfig

Config = TypeVar("Config", bound=EmbedderConfig | ClassifierConfig | RerankerConfig)
LANGUAGE_HEAD = ("lm_head.weight",)
LIMIT = "refzoo.max_input_tokens"


def backbone_in(language_model: Checkpoint) -> DecoderConfig:
    assert isinstance(language_model.config, DecoderConfig)
    return language_model.config


def without_head(weights: Weights, part: str = "the language head", names: Iterable[str] = LANGUAGE_HEAD) -> Weights:
    """Drops the tensors with our `names`, and lists them as the skipped `part`."""
    used, skipped = set_aside(weights.tensors, {weights.row(name).name: part for name in names}.get)
    return Weights(used, weights.row, {**weights.skipped, **skipped})


def with_config(below: Checkpoint, config: EmbedderConfig | ClassifierConfig) -> Checkpoint:
    """The language model `below` as the model of `config`, which has no language head."""
    return replace(below, config=config, weights=lambda: without_head(below.weights()))


def limit_in_gguf(file: Gguf) -> int | None:
    return file.settings().size(LIMIT) if LIMIT in file.metadata else None


def lost_maths(config: PooledConfig) -> list[str]:
    return text_gguf.lost_maths(config.backbone)


def write_gguf(export: Export[Config], path: Path, head_keys: Mapping[str, Any], own_keys: Mapping[str, Any]) -> None:
    """`head_keys` go under the architecture's name, and `own_keys` are written as they are."""
    backbone = export.config.backbone
    architecture = family_of(backbone).gguf.architecture
    keys = {f"{architecture}.{key}": value for key, value in head_keys.items()}
    keys |= {LIMIT: export.config.max_input_tokens, **own_keys}
    tensors = entries(export, text_gguf.table(backbone), lambda _: export.kind)
    text_gguf.write_backbone(export, path, backbone, architecture, keys, tensors)
