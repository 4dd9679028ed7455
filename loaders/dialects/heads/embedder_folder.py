"""An embedder as sentence-transformers saves it. A language model's folder can be read as one, too."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from refzoo.loaders.checkpoint import Checkpoint, Export
from refzoo.loaders.containers.folders import Folder
from refzoo.loaders.containers.json_files import write_json
from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.dialects.text import text_folder
from refzoo.loaders.tokenizers.embedding_end import fix_end_token, is_qwen3_embedding
from refzoo.models import DecoderConfig, EmbedderConfig
from refzoo.ops.errors import require
from refzoo.ops.pooling import Pooling

from . import sentence_modules
from .pooled import backbone_in, with_config
from .sentence_modules import MODEL_SETTINGS, MODULES, TRANSFORMER_SETTINGS

POOLINGS: dict[str, Pooling] = {"lasttoken": "last", "mean": "mean", "cls": "first"}
FLAGS = {"lasttoken": "lasttoken", "mean_tokens": "mean", "cls_token": "cls"}  # Older files have one for each mode.
PIPELINE = ("Transformer", "Pooling", "Normalize")  # The last is optional.
ALWAYS_THERE = {"query": "", "document": ""}
STATES = {"method": "forward", "method_output_name": "last_hidden_state"}


def recognise(folder: Folder) -> bool:
    return MODULES in folder and text_folder.recognise(folder)


def read(folder: Folder) -> Checkpoint:
    below = text_folder.read(folder)
    if MODULES in folder:
        return with_config(below, read_config(folder, backbone_in(below)))
    fix = partial(fix_end_token, replaces=is_qwen3_embedding(folder.root, below.metadata))
    return replace(with_config(below, EmbedderConfig(backbone=backbone_in(below))), fix_tokenizer=fix)


def read_config(folder: Folder, backbone: DecoderConfig) -> EmbedderConfig:
    modules = sentence_modules.require_modules(folder, PIPELINE, PIPELINE[:-1])
    with folder.settings(modules["Pooling"]) as settings:
        pooling = _read_pooling(settings)
    with folder.settings(TRANSFORMER_SETTINGS, optional=True) as settings:
        settings.expect({"transformer_task": "feature-extraction"})
        modalities = settings.section("modality_config")
        modalities.section("text").expect(STATES)
        modalities.section("message").expect({**STATES, "format": ("flat", "auto")})
    with folder.settings(MODEL_SETTINGS, optional=True) as settings:
        dimensions = settings.size("truncate_dim") if "truncate_dim" in settings else None
        similarity = settings.get("similarity_fn_name", str, "cosine")
    prompts, default = sentence_modules.read_prompts(folder)
    return EmbedderConfig(
        backbone=backbone,
        max_input_tokens=sentence_modules.read_limit(folder, backbone),
        pooling=pooling,
        prompts=ALWAYS_THERE | prompts,
        default_prompt_name=default,
        default_dimensions=dimensions,
        uses_chat_template="message" in modalities,
        normalises="Normalize" in modules,
        similarity=similarity,
    )


def _read_pooling(settings: Settings) -> Pooling:
    flags = settings.under("pooling_mode_")
    flagged = [FLAGS.get(flag, flag) for flag in flags.values if flags.get(flag, bool)]
    named = settings.raw("pooling_mode", flagged or "mean")
    modes = [str(mode) for mode in named] if isinstance(named, list) else [str(named)]
    is_known = len(modes) == 1 and modes[0] in POOLINGS
    require(is_known, f"the pooling {' and '.join(modes)} is not supported; refzoo has one of {', '.join(POOLINGS)}")
    pooling = POOLINGS[modes[0]]
    if pooling != "last":  # The last token is never the prompt's.
        settings.expect({"include_prompt": True})
    return pooling


def write(export: Export[EmbedderConfig], root: Path) -> None:
    config = export.config
    text_folder.write_backbone(export, root, config.backbone)
    transformer: dict[str, object] = {"max_seq_length": config.max_input_tokens or config.backbone.longest_context}
    if config.uses_chat_template:  # Older releases of sentence-transformers do not know these keys.
        modalities = {"text": STATES, "message": STATES | {"format": "flat"}}
        transformer |= {"modality_config": modalities, "module_output_name": "token_embeddings"}
    flags = {f"pooling_mode_{flag}": POOLINGS[mode] == config.pooling for flag, mode in FLAGS.items()}
    modules: dict[str, Mapping[str, object]] = {
        "sentence_transformers.models.Transformer": transformer,
        "sentence_transformers.models.Pooling": {"word_embedding_dimension": config.backbone.hidden_size, **flags},
    }
    if config.normalises:
        modules["sentence_transformers.models.Normalize"] = {}
    sentence_modules.write_modules(root, modules)
    settings = {
        "prompts": config.prompts,
        "default_prompt_name": config.default_prompt_name,
        "truncate_dim": config.default_dimensions,
        "similarity_fn_name": config.similarity,
    }
    write_json(root / MODEL_SETTINGS, settings)
