"""What the dialects of embedders, classifiers and rerankers share. Each first reads its file as a language model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from refzoo.models import ClassifierConfig, DecoderConfig, EmbedderConfig, RerankerConfig
from refzoo.models.heads import PooledConfig

from ..checkpoint import Checkpoint, Export, Weights, set_aside
from ..containers.sources import Gguf
from ..families import family_of
from . import text_gguf
from .gguf_model import entries

Config = TypeVar("Config", bound=EmbedderConfig | ClassifierConfig | RerankerConfig)
LIMIT = "refzoo.max_input_tokens"


def backbone_in(language_model: Checkpoint) -> DecoderConfig:
    assert isinstance(language_model.config, DecoderConfig)
    return language_model.config


def without_language_head(weights: Weights, part: str = "the language head") -> Weights:
    """`part` is the name under which the head is listed as skipped."""
    used, skipped = set_aside(weights.tensors, {weights.row("lm_head.weight").name: part}.get)
    return Weights(used, weights.row, {**weights.skipped, **skipped})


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
