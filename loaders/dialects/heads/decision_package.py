"""Decision 2.0 as its publisher packs it: a config.json that points to a backbone, a head and their settings."""

import hashlib
import json
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from refzoo.loaders.checkpoint import Checkpoint, Export, Weights
from refzoo.loaders.containers.folders import Folder
from refzoo.loaders.containers.json_files import write_json
from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.dialects.folder_writer import own_section, read_own_metadata, stored_dtype, write_weights
from refzoo.loaders.dialects.text.family import family_of
from refzoo.loaders.dialects.text.text_folder import read_backbone
from refzoo.loaders.tables import Row
from refzoo.loaders.tokenizers.tokenizer_folder import token_id_settings, write_tokenizer
from refzoo.models import Decision2Config, DecoderConfig
from refzoo.models.decision2 import QUESTION_TYPES
from refzoo.ops.errors import require

POINTER = {"decision_format": "vllm-sr-decision", "format_version": 2, "package_schema": "dev2-package/1"}
HEAD = {"prompt_version": "decision2-segmented-options-global-query-v1", "head_variant": "shared"}
SCORE_BIAS = {"format": "dev2-score-bias-v1"}
CALIBRATION = {"calibration_version": "decision2-per-type-temperature/1"}


def file_name(name: str) -> str:
    return name.partition(".")[2]  # The backbone and the head each have files of their own.


def architecture_name(backbone: DecoderConfig) -> str:
    published = family_of(backbone).decision_names
    return f"{published.package if published else backbone.model_type}-text-endpoints-global-query-shared-bilinear-mlp"


def warn_if_unknown(backbone: DecoderConfig) -> None:
    if not family_of(backbone).decision_names:
        cause = f"no other runtime knows a decision head on {backbone.model_type}"
        warnings.warn(f"{cause}, so only refzoo will load this model", stacklevel=2)


def recognise(folder: Folder) -> bool:
    with folder.settings("config.json") as pointer:
        return "decision_format" in pointer


def read(folder: Folder) -> Checkpoint:
    with folder.settings("config.json") as pointer:
        pointer.expect(POINTER)
        backbone_file = pointer.section("backbone").get("config", str)
        files = pointer.section("backbone").texts("weights")
    with folder.settings(backbone_file) as settings:
        backbone = read_backbone(settings)
    config, head_file, metadata = read_head(folder, backbone, "full")

    def weights() -> Weights:
        tensors = family_of(backbone).folder.taken_apart(folder.tensors([*files, head_file]), backbone)
        return Weights(tensors, lambda name: Row(file_name(name)))

    return Checkpoint(folder, config, weights, metadata)


def read_head(folder: Folder, backbone: DecoderConfig, form: str) -> tuple[Decision2Config, str, dict[str, Any]]:
    """The config, the file of the head's weights, and the metadata. `form` is the expected `checkpoint_format`."""
    with folder.settings("config.json") as pointer:
        pointer.section("tokenizer").expect({"json": "tokenizer.json"})
        head_file = pointer.get("model_config", str)
        heads = pointer.section("decision_weights")
        weights_file = heads.get("decision_head", str)
        heads.refuse_unread()
        calibration = pointer.section("calibration").get("temperature_file", str) if "calibration" in pointer else None
        limit = pointer.size("max_input_tokens")
        manifest = pointer.get("manifest", str, "MODEL_MANIFEST.json")
        metadata = read_own_metadata(pointer)
        if "model_name" in pointer:
            metadata["name"] = pointer.get("model_name", str)
        eps = pointer.section("refzoo").number("layer_norm_eps", 1e-5)
    with folder.settings(head_file) as head:
        head.expect({"checkpoint_format": form})
        head.expect(HEAD | {"architecture": architecture_name(backbone), "readout": None, "dec_residual": None})
        sizes = {"head_dim": head.size("head_dim"), "max_options": head.size("max_options", 255)}
    config = Decision2Config(
        backbone=backbone,
        **sizes,
        layer_norm_eps=eps,
        max_input_tokens=min(limit, backbone.context),
        score_bias=_read_score_bias(folder, manifest),
        temperatures=_read_temperatures(folder, calibration) if calibration else {},
    )
    return config, weights_file, metadata


def _read_score_bias(folder: Folder, manifest_file: str) -> dict[int, tuple[float, ...]]:
    with folder.settings(manifest_file, optional=True) as manifest:
        listed = manifest.section("score_bias").get("file", str, "")
    with folder.settings(listed or "score_bias.json", optional=not listed) as settings:
        settings.expect(SCORE_BIAS)
        offsets = settings.section("offsets")
        bias = {}
        require("offsets" in settings or not settings.values, "the key offsets is missing")
        for count in offsets.values:
            levels = Settings({str(i): value for i, value in enumerate(offsets.get(count, list))}, f"offsets.{count}.")
            require(count == str(len(levels.values)), f"offsets.{count} must have {count} numbers")
            bias[int(count)] = tuple(levels.number(level, above=-math.inf) for level in levels.values)
        return bias


def _read_temperatures(folder: Folder, name: str) -> dict[str, float]:
    with folder.settings(name) as settings:
        settings.expect(CALIBRATION)
        return {kind: settings.section("temperature_by_type").number(kind) for kind in QUESTION_TYPES}


def write(export: Export[Decision2Config], root: Path) -> None:
    write_head(export, root, _write_backbone(export, root), {})


def write_head(
    export: Export[Decision2Config], root: Path, files: Mapping[str, object], form: Mapping[str, object]
) -> None:
    """Writes all but the backbone. `files` are further keys for config.json, and `form` for decision_config.json."""
    config = export.config
    warn_if_unknown(config.backbone)
    head = [name for name in export.shapes if name.startswith("head.")]
    write_weights(export, root / "decision_head.safetensors", head, file_name, kept_wide=tuple(head))
    ids = token_id_settings(export.tokenizer)
    sizes = {"head_dim": config.head_dim, "max_options": config.max_options}
    names = {"architecture": architecture_name(config.backbone), "backbone_model_type": config.backbone.model_type}
    write_json(root / "decision_config.json", names | HEAD | sizes | dict(form))
    write_tokenizer(export.tokenizer, root)

    fitted_to = {"model_sha256": _fingerprint(root)}
    # llama.cpp's converter needs this file, even where there is no bias.
    offsets = {str(levels): bias for levels, bias in config.score_bias.items()}
    write_json(root / "score_bias.json", SCORE_BIAS | fitted_to | {"fit": {}, "offsets": offsets})
    if config.temperatures:
        cause = "llama.cpp's converter drops a package's temperatures"
        warnings.warn(f"{cause}; to take them to llama.cpp, save a GGUF", stacklevel=2)
        by_type = {kind: config.temperatures.get(kind, 1.0) for kind in QUESTION_TYPES}
        write_json(root / "calibration.json", CALIBRATION | fitted_to | {"temperature_by_type": by_type})
    pointer: dict[str, Any] = {
        "model_type": "decision2",
        "architectures": ["Decision2Model"],
        "model_name": export.metadata.get("name", "decision2"),
        "model_config": "decision_config.json",
        **files,
        "decision_weights": {"decision_head": "decision_head.safetensors"},
        "tokenizer": {"config": "tokenizer_config.json", "json": "tokenizer.json"},
        "max_input_tokens": config.max_input_tokens,
        "calibration": {"temperature_file": "calibration.json"} if config.temperatures else None,
    }
    own = own_section(export, layer_norm_eps=config.layer_norm_eps)
    write_json(root / "config.json", POINTER | pointer | ids | own)


def _write_backbone(export: Export[Decision2Config], root: Path) -> dict[str, object]:
    """Gives the keys of config.json that point to it."""
    backbone = export.config.backbone
    keys = family_of(backbone).folder
    names = [name for name in export.shapes if not name.startswith("head.")]
    write_weights(export, root / "backbone/model.safetensors", names, file_name, keys.kept_wide)
    settings = keys.write(backbone, keys.backbone_class) | token_id_settings(export.tokenizer)
    write_json(root / "backbone/config.json", settings | {"dtype": stored_dtype(export)})
    files = {"config": "backbone/config.json", "weights": ["backbone/model.safetensors"]}
    return {"runtime_family": "decision2-qwen-full", "backbone": files}


def _fingerprint(root: Path) -> str:
    """The publisher's identity of a model: the hash of its files' hashes."""
    hashes = {}
    for path in filter(Path.is_file, root.rglob("*")):
        with path.open("rb") as file:
            hashes[path.relative_to(root).as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashlib.sha256(json.dumps(hashes, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
