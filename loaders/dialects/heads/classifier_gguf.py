"""A classifier as llama.cpp runs one: rank pooling, with the head as `cls.output`."""

from dataclasses import replace
from math import prod
from pathlib import Path

from refzoo.loaders.checkpoint import Checkpoint, Export
from refzoo.loaders.containers.sources import Gguf
from refzoo.loaders.dialects.text import text_gguf
from refzoo.loaders.dialects.text.family import family_of
from refzoo.loaders.dialects.text.text_gguf import NO_POOLING, RANK_POOLING, pooling_type
from refzoo.models import ClassifierConfig
from refzoo.models.heads import PooledConfig
from refzoo.ops.errors import blame, require

from . import pooled
from .classifier_folder import numbered_labels

HEAD = "cls.output.weight"
LABELS = "classifier.output_labels"
PAD = "refzoo.classifier.pad_token_id"  # llama.cpp reads the very last token, so only our own files name one.
PROBLEM = "refzoo.classifier.problem_type"


def recognise(file: Gguf) -> bool:
    return text_gguf.recognise(file) and (pooling_type(file) == RANK_POOLING or HEAD in file.stored)


def read(file: Gguf) -> Checkpoint:
    below = text_gguf.read_backbone(file, (NO_POOLING, RANK_POOLING), (LABELS,))
    backbone = pooled.backbone_in(below)
    keys = file.settings()
    with blame(file):
        cause = f"llama.cpp's rank pooling of {file.architecture} is not the head that refzoo has"
        require(family_of(backbone).gguf.ranks, f"{cause}; load the model's folder")
        advice = 'if this is a reranker, give task="rerank" or --task rerank'
        require(HEAD in file.stored, f"the file has rank pooling but no {HEAD}; {advice}")
        numbered = numbered_labels(prod(file.stored[HEAD].shape[:-1]))
        config = ClassifierConfig(
            backbone=backbone,
            max_input_tokens=pooled.limit_in_gguf(file),
            labels=tuple(keys.texts(f"{file.architecture}.{LABELS}", list(numbered))),
            pad_token_id=keys.get(PAD, int) if PAD in keys else None,
            problem_type=keys.raw(PROBLEM, "") or None,
        )
    return pooled.with_config(below, config)


def lost_in_ranking(config: PooledConfig) -> list[str]:
    backbone = config.backbone
    lost = pooled.lost_maths(config)
    if not family_of(backbone).gguf.ranks:
        lost.append(f"the classification head, which llama.cpp does not run on a {backbone.model_type} model")
    return lost


def lost_maths(config: ClassifierConfig) -> list[str]:
    """llama.cpp always takes the softmax."""
    lost = lost_in_ranking(config)
    if len(config.labels) == 1:
        lost.append("a single label, which would always score 1")
    elif config.activation != "softmax":
        lost.append(f"the problem_type {config.problem_type}")
    return lost


def write(export: Export[ClassifierConfig], path: Path) -> None:
    config = export.config
    head_keys = {"pooling_type": RANK_POOLING, LABELS: list(config.labels)}
    # With this template the file would be read as a reranker.
    templates = {name: text for name, text in export.tokenizer.other_templates.items() if name != "rerank"}
    export = replace(export, tokenizer=replace(export.tokenizer, other_templates=templates))
    pooled.write_gguf(export, path, head_keys, {PAD: config.pad_token_id, PROBLEM: config.problem_type})
