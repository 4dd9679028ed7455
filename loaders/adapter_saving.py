"""Writes a LoRA without its base: as a peft folder, a decision model's adapter package, or llama.cpp's GGUF."""

import os
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

from refzoo.models import ClassifierConfig, Decision2Config, DecoderConfig, ModelConfig, ModelModule
from refzoo.ops.errors import blame, require

from .adapter import TrainedAdapter
from .checkpoint import Export
from .containers.atomic import matching, replacing_file, updating_folder
from .containers.destinations import folder_destination
from .containers.journal import recover
from .containers.json_files import read_json
from .containers.settings import Settings
from .containers.sources import Gguf, Source, open_source
from .containers.user_paths import require_replaceable
from .dialects import decision_package, lora_gguf, peft_folder, peft_writer
from .plain_numbers import plain_tree
from .replaceable import TASK_FILES, TOKENIZER_FILES
from .saving import FLOAT_KINDS, is_gguf, output_path, parse_kind, require_writable
from .tokenizers.tokenizer import Tokenizer

ADAPTER_FILES = (peft_folder.CONFIG, peft_folder.WEIGHTS, peft_folder.OWN_FILE, *TOKENIZER_FILES)
PACKAGE_FILES = ("config.json", "calibration.json", "adapter/adapter_*", *TASK_FILES["decision"])


def check_adapter_target(target: Source, quant: str | None, config: ModelConfig) -> tuple[Path, str]:
    """The path and the tensor type. An adapter replaces only an adapter, so never its own base."""
    path = output_path(target)
    kind = parse_kind(quant or "f32")
    with blame(path):
        require(kind in FLOAT_KINDS, f"an adapter holds {', '.join(FLOAT_KINDS)}, not {kind}")
        if is_gguf(path):
            cause = "llama.cpp's LoRA file is for a language model, and has no place for a head"
            require(isinstance(config, DecoderConfig), f"{cause}; give a folder")
            require_replaceable(path, "a LoRA GGUF", _is_lora_gguf)
        else:
            require(not path.is_file(), "this is a file; give a folder or a .gguf name")
            root = folder_destination(path)
            require_writable(root)
            recover(root)
            _replaced_files(root, ())
    return path, kind


def _is_lora_gguf(path: Path) -> bool:
    file = open_source(path, headers_only=True)
    return isinstance(file, Gguf) and lora_gguf.recognise(file)


def _replaced_files(root: Path, arriving: Iterable[str]) -> set[str]:
    """Those of an earlier adapter."""
    if os.path.lexists(root / "config.json"):
        pointer = Settings(read_json(root / "config.json"))
        is_package = "decision_format" in pointer and "adapter" in pointer
        require(is_package, "this folder holds a whole model, and an adapter replaces only an adapter")
        return matching(root, (*PACKAGE_FILES, *TOKENIZER_FILES))
    found = matching(root, (*ADAPTER_FILES, "adapter_model.*", *PACKAGE_FILES))
    found |= {name for name in arriving if os.path.lexists(root / name)}
    old = matching(root, ADAPTER_FILES) if (root / peft_folder.CONFIG).exists() else set()
    others = ", ".join(sorted(found - old))
    cause = f"the adapter would overwrite or be read with files that are not part of one: {others}"
    require(not others, f"{cause}; move them away, or choose another folder")
    return old


def save_adapter(
    module: ModelModule,
    tokenizer: Tokenizer,
    metadata: dict[str, Any],
    target: Source,
    quant: str | None,
    adapter: TrainedAdapter,
) -> Path:
    """`module` is the model without its LoRA. Of its weights, only a head is written."""
    config = plain_tree(module.config)
    path, kind = check_adapter_target(target, quant, config)
    heads = {Decision2Config: "head.", ClassifierConfig: "score."}
    head = heads.get(type(config))
    shapes = {name: tuple(weight.shape) for name, weight in module.named_parameters() if head and name.startswith(head)}
    export = Export(config, shapes, lambda name: attrgetter(name)(module), kind, tokenizer, plain_tree(metadata))
    with blame(path):
        if is_gguf(path):
            with replacing_file(path) as file:
                lora_gguf.write(cast(Export[DecoderConfig], export), adapter, file)
        else:
            with updating_folder(path, _replaced_files) as root:
                if isinstance(config, Decision2Config):
                    decision_package.write(cast(Export[Decision2Config], export), root, adapter)
                else:
                    peft_writer.write(export, adapter, root)
    return path
