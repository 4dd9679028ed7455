"""A language model as transformers saves it. The tensor names are ours."""

from collections.abc import Mapping
from pathlib import Path

from refzoo.loaders.checkpoint import Checkpoint, Config, Export, Weights, set_aside
from refzoo.loaders.containers.folders import Folder
from refzoo.loaders.containers.json_files import write_json
from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.dialects.folder_writer import own_section, read_own_metadata, stored_dtype, write_weights
from refzoo.loaders.tables import Row
from refzoo.loaders.tokenizers.tokenizer_folder import token_id_settings, write_tokenizer
from refzoo.models import DecoderConfig
from refzoo.ops.errors import require

from .family import family_of, family_on_hub, refuse_model_type
from .quantised_folder import dequantised, fp8_block

RECOMPUTED = ("rotary_emb.inv_freq", "rotary_emb.original_inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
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
    cause = "this is a Decision 3.0 model, with a readout of its own and attention that is not causal"
    require("readout.safetensors" not in folder, f"{cause}; refzoo does not run it, but runs Decision 2.0")
    with folder.settings("config.json") as settings:
        block = fp8_block(folder, settings)
        config = read_backbone(settings)
        metadata = read_own_metadata(settings)
    # refzoo does not use the sampling settings, but keeps them for a save.
    with folder.settings("generation_config.json", optional=True) as generation:
        sampled = generation.values if generation.values.get("do_sample") else {}
        metadata |= {ours: sampled[key] for key, ours in SAMPLING.items() if key in sampled}

    return Checkpoint(folder, config, lambda: backbone_weights(folder.tensors(), config, block), metadata)


def backbone_weights(stored: dict[str, Stored], config: DecoderConfig, block: tuple[int, int] | None) -> Weights:
    keys = family_of(config).folder
    stored = {name: tensor for name, tensor in stored.items() if not name.endswith(RECOMPUTED)}
    used, skipped = set_aside(stored, keys.skipped_part)
    if block:
        used = dequantised(used, block)
    prefix = next((prefix for prefix in keys.backbone_prefixes if f"{prefix}embed_tokens.weight" in used), "model.")

    def row(name: str) -> Row:
        return Row(prefix + name.removeprefix("model.") if name.startswith("model.") else name)

    return Weights(keys.taken_apart(used, config), row, skipped)


def read_backbone(settings: Settings) -> DecoderConfig:
    model_type = settings.get("model_type", str)
    family = family_on_hub(model_type)
    if family is None:
        raise refuse_model_type(model_type)
    for name in settings.texts("architectures", []):
        labels_tokens = name.endswith(("ForTokenClassification", "ForQuestionAnswering"))
        require(not labels_tokens, f"{name} labels each token, and refzoo's classifier labels a whole text")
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
