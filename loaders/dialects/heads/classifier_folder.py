"""A classifier as transformers saves a `…ForSequenceClassification`."""

import warnings
from pathlib import Path
from typing import cast

from refzoo.loaders.checkpoint import Checkpoint, Export
from refzoo.loaders.containers.folders import Folder
from refzoo.loaders.containers.json_files import write_json
from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.dialects.text import text_folder
from refzoo.loaders.dialects.text.family import family_of
from refzoo.models import ClassifierConfig
from refzoo.models.classifier import Problem
from refzoo.ops.errors import require

from .pooled import backbone_in, with_config
from .sentence_modules import MODULES, TRANSFORMER_SETTINGS, read_limit, require_modules

HEAD = "ForSequenceClassification"
MOST_LABELS = 2**20


def recognise(folder: Folder) -> bool:
    with folder.settings("config.json") as settings:
        has_head = any(name.endswith(HEAD) for name in settings.texts("architectures", []))
    return has_head and text_folder.recognise(folder)


def read(folder: Folder) -> Checkpoint:
    below = text_folder.read(folder)
    if MODULES in folder:  # sentence-transformers saves a cross-encoder so.
        require_modules(folder, ("Transformer",))
    limit = read_limit(folder, backbone_in(below))
    with folder.settings("config.json") as settings:
        text = settings.section("text_config") if "text_config" in settings else settings
        config = ClassifierConfig(
            backbone=backbone_in(below),
            max_input_tokens=limit,
            labels=_read_labels(settings),
            pad_token_id=text.get("pad_token_id", int) if "pad_token_id" in text else None,
            problem_type=cast(Problem, settings.get("problem_type", str, "")) or None,
        )
    return with_config(below, config)


def numbered_labels(count: int) -> tuple[str, ...]:
    require(count <= MOST_LABELS, f"the classifier has over {MOST_LABELS:,} labels")
    return tuple(f"LABEL_{index}" for index in range(count))


def _read_labels(settings: Settings) -> tuple[str, ...]:
    names = settings.section("id2label")
    if not names.values:
        return numbered_labels(settings.size("num_labels", 2))
    settings.expect({"num_labels": len(names.values)})
    return tuple(str(names.raw(str(index))) for index in range(len(names.values)))


def write(export: Export[ClassifierConfig], root: Path) -> None:
    config = export.config
    if not family_of(config.backbone).folder.has_classifier:
        cause = f"transformers has no classifier on {config.backbone.model_type}"
        warnings.warn(f"{cause}, so only refzoo will load this folder", stacklevel=2)
    keys: dict[str, object] = {
        "id2label": dict(enumerate(config.labels)),
        "label2id": {label: index for index, label in enumerate(config.labels)},
        "pad_token_id": config.pad_token_id,
        "problem_type": config.problem_type,
    }
    text_folder.write_backbone(export, root, config.backbone, HEAD, keys)
    if config.max_input_tokens:
        write_json(root / TRANSFORMER_SETTINGS, {"max_seq_length": config.max_input_tokens})
