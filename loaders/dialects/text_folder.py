"""A language model as transformers saves it. The tensor names are ours."""

from collections.abc import Mapping
from pathlib import Path

from refzoo.models import DecoderConfig

from ..checkpoint import Checkpoint, Config, Export, Weights, set_aside
from ..containers.folders import Folder
from ..containers.json_files import write_json
from ..containers.settings import Settings
from ..containers.stored import Stored
from ..families import FAMILIES, family_of, family_on_hub
from ..tokenizers.tokenizer import token_id_settings, write_tokenizer
from .folder_writer import own_section, read_own_metadata, stored_dtype, write_weights
from .refusals import refuse_model_type
from .tables import Row

RECOMPUTED = "rotary_emb.inv_freq"
SAMPLING = {
    "temperature": "sampling.temp",
    "top_k": "sampling.top_k",
    "top_p": "sampling.top_p",
    "min_p": "sampling.min_p",
    "repetition_penalty": "sampling.penalty_repeat",
}


def recognise(folder: Folder) -> bool:
    with folder.settings("config.json") as settings:
        return family_on_hub(settings.get("model_type", str, "")) is not None


def read(folder: Folder) -> Checkpoint:
    with folder.settings("config.json") as settings:
        config = read_backbone(settings)
        metadata = read_own_metadata(settings)
    # refzoo does not use the sampling settings, but keeps them for a save.
    with folder.settings("generation_config.json", optional=True) as generation:
        sampled = generation.values if generation.values.get("do_sample") else {}
        metadata |= {ours: sampled[key] for key, ours in SAMPLING.items() if key in sampled}

    return Checkpoint(folder, config, lambda: backbone_weights(folder.tensors(), config), metadata)


def backbone_weights(stored: dict[str, Stored], config: DecoderConfig) -> Weights:
    keys = family_of(config).folder
    used, skipped = set_aside(
        {name: stored[name] for name in stored if not name.endswith(RECOMPUTED)}, keys.skipped_part
    )
    prefix = next((prefix for prefix in keys.backbone_prefixes if f"{prefix}embed_tokens.weight" in used), "model.")

    def row(name: str) -> Row:
        return Row(prefix + name.removeprefix("model.") if name.startswith("model.") else name)

    return Weights(keys.taken_apart(used, config), row, skipped)


def read_backbone(settings: Settings) -> DecoderConfig:
    model_type = settings.get("model_type", str)
    family = family_on_hub(model_type)
    if family is None:
        raise refuse_model_type(model_type, FAMILIES)
    return family.folder.read(settings, family.config)


def write(export: Export[DecoderConfig], root: Path) -> None:
    write_backbone(export, root, export.config)


def write_backbone(
    export: Export[Config],
    root: Path,
    config: DecoderConfig,
    head: str = "ForCausalLM",
    head_keys: Mapping[str, object] | None = None,
) -> None:
    """Writes a model on the backbone `config`. `head` is the end of transformers' class name."""
    dialect = family_of(config).folder
    ids = token_id_settings(export.tokenizer)
    keys = dialect.write(config, head) | ids | dict(head_keys or {})
    write_json(root / "config.json", keys | {"dtype": stored_dtype(export)} | own_section(export))
    sampling = {key: export.metadata[ours] for key, ours in SAMPLING.items() if ours in export.metadata}
    if sampling:
        sampling["do_sample"] = True
    write_json(root / "generation_config.json", ids | sampling)
    write_weights(export, root / "model.safetensors", export.shapes, str, dialect.kept_wide)
    write_tokenizer(export.tokenizer, root)
