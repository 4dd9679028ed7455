"""An embedder as llama.cpp stores it: a language model with a pooling type."""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

from refzoo.loaders.checkpoint import Checkpoint, Export
from refzoo.loaders.containers.sources import Gguf
from refzoo.loaders.dialects.text import text_gguf
from refzoo.loaders.dialects.text.text_gguf import NO_POOLING, pooling_type
from refzoo.loaders.tokenizers.embedding_end import fix_end_token, is_qwen3_embedding
from refzoo.models import EmbedderConfig
from refzoo.models.embedder import QWEN_PROMPTS
from refzoo.ops.errors import blame, require
from refzoo.ops.pooling import Pooling

from . import pooled

POOLINGS: dict[int, Pooling] = {1: "mean", 2: "first", 3: "last"}
OWN = "refzoo.embedding."  # llama.cpp has no keys for prompts.


def recognise(file: Gguf) -> bool:
    return text_gguf.recognise(file) and pooling_type(file) in POOLINGS


def read(file: Gguf) -> Checkpoint:
    below = text_gguf.read_backbone(file, (NO_POOLING, *POOLINGS))
    if pooling_type(file) == NO_POOLING:
        cause = f"{file} has no pooling type, a known fault, so llama.cpp does not pool"
        warnings.warn(f"{cause}; refzoo reads the last token, and records that in a saved copy", stacklevel=2)
    with blame(file):
        own = file.settings(OWN)
        names = own.texts("prompt_names", list(QWEN_PROMPTS))
        prompts = own.texts("prompts", list(QWEN_PROMPTS.values()))
        require(len(names) == len(prompts), f"{OWN}prompts and {OWN}prompt_names differ in length")
        config = EmbedderConfig(
            backbone=pooled.backbone_in(below),
            max_input_tokens=pooled.limit_in_gguf(file),
            pooling=POOLINGS.get(pooling_type(file), "last"),
            prompts=dict(zip(names, prompts, strict=True)),
            default_prompt_name=own.get("default_prompt_name", str, "") or None,
            default_dimensions=own.size("dimensions") if "dimensions" in own else None,
            normalises=own.get("normalises", bool, True),
            similarity=own.get("similarity", str, "cosine"),
        )
    # The end token is repaired only for Qwen3-Embedding, and for a file that is not marked as an embedder.
    is_qwens = is_qwen3_embedding(file.path, below.metadata)
    may_lack_its_end = config.pooling == "last" and not own.values and (is_qwens or pooling_type(file) == NO_POOLING)
    fix = partial(fix_end_token, replaces=is_qwens) if may_lack_its_end else None
    return replace(pooled.with_config(below, config), fix_tokenizer=fix)


def lost_maths(config: EmbedderConfig) -> list[str]:
    return pooled.lost_maths(config) + (["the chat template around each text"] if config.uses_chat_template else [])


def write(export: Export[EmbedderConfig], path: Path) -> None:
    config = export.config
    numbers = {pooling: number for number, pooling in POOLINGS.items()}
    prompts = config.prompts or {"document": ""}  # A GGUF cannot hold an empty list.
    own_keys = {
        f"{OWN}prompt_names": list(prompts),
        f"{OWN}prompts": list(prompts.values()),
        f"{OWN}default_prompt_name": config.default_prompt_name,
        f"{OWN}dimensions": config.default_dimensions,
        f"{OWN}normalises": None if config.normalises else False,
        f"{OWN}similarity": None if config.similarity == "cosine" else config.similarity,
    }
    pooled.write_gguf(export, path, {"pooling_type": numbers[config.pooling]}, own_keys)
