"""Writes a LoRA without its base: as a peft folder, a decision model's adapter package, or llama.cpp's GGUF."""

import os
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

from torch import nn

from refzoo.models import ClassifierConfig, Decision2Config, DecoderConfig, ModelConfig, ModelModule
from refzoo.ops.errors import blame, require

from .adapters import decision_adapter, lora_gguf, peft_folder
from .checkpoint import Export
from .containers.atomic import matching, replacing_file, require_no_unfinished_save, updating_folder
from .containers.json_files import read_json
from .containers.portable import portable_source
from .containers.settings import Settings
from .containers.sources import Gguf, Source, fingerprint, open_source
from .containers.user_paths import folder_destination, require_replaceable
from .edits import EDITS_LISTED, changed_weights
from .lora import BASE_FINGERPRINT, BaseName, TrainedAdapter
from .origin import Origin
from .replaceable import TASK_FILES, TOKENIZER_FILES
from .rounding import HEADS
from .saving import FLOAT_KINDS, is_gguf, output_path, parse_kind, shared_metadata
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
            root = folder_destination(path)
            require_no_unfinished_save(root)
            _replaced_files(root, ())
    return path, kind


def checked_base(module: nn.Module, origin: Origin, name: str, task: str) -> tuple[BaseName, str | None]:
    """The base that an adapter of this model names, and its fingerprint if it is local."""
    require(origin.source, "an adapter names its base, and this model was made in memory; save it and load that")
    cause = f"{name} is for the task {task}, and cannot be an adapter's base"
    require(task not in ("embedding", "rerank"), f"{cause}; leave out adapter_only")
    changed = changed_weights(module, origin.stored)
    changed = [edit for edit in changed if not edit.startswith(HEADS)]  # A head is written whole.
    cause = f"an adapter names its base's file, and the model was changed since: {'; '.join(changed[:EDITS_LISTED])}"
    require(not changed, f"{cause}; save it and load that")
    base = origin.base or BaseName(origin.source, origin.revision)
    return base, fingerprint(open_source(base.source)) if os.path.isabs(base.source) else None


def _is_lora_gguf(path: Path) -> bool:
    file = open_source(path, headers_only=True)
    return isinstance(file, Gguf) and lora_gguf.recognise(file)


def _replaced_files(root: Path, added: Iterable[str]) -> set[str]:
    """The files of an earlier adapter. Any other file that is in the way is refused."""
    if os.path.lexists(root / "config.json"):
        pointer = Settings(read_json(root / "config.json"))
        is_package = "decision_format" in pointer and "adapter" in pointer
        require(is_package, "this folder holds a whole model, and an adapter replaces only an adapter")
        return matching(root, (*PACKAGE_FILES, *TOKENIZER_FILES))
    found = matching(root, (*ADAPTER_FILES, "adapter_model.*", *PACKAGE_FILES))
    found |= {name for name in added if os.path.lexists(root / name)}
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
    fingerprint: str | None,
) -> Path:
    """`module` is the model without its LoRA. Of its weights, only a head is written.

    `fingerprint` is that of a local base. One on the hub is known by its commit.
    """
    config = module.config
    path, kind = check_adapter_target(target, quant, config)
    heads = {Decision2Config: "head.", ClassifierConfig: "score."}
    head = heads.get(type(config))
    shapes = {name: tuple(weight.shape) for name, weight in module.named_parameters() if head and name.startswith(head)}
    naming = path if is_gguf(path) else path / peft_folder.CONFIG
    metadata = shared_metadata(metadata, config, naming) | {BASE_FINGERPRINT: fingerprint}
    adapter = adapter._replace(base=BaseName(portable_source(adapter.base.source, naming), adapter.base.revision))
    export = Export(config, shapes, lambda name: attrgetter(name)(module), kind, tokenizer, metadata)
    with blame(path):
        if is_gguf(path):
            with replacing_file(path) as file:
                lora_gguf.write(cast(Export[DecoderConfig], export), adapter, file)
        else:
            with updating_folder(path, _replaced_files) as root:
                if isinstance(config, Decision2Config):
                    decision_adapter.write(cast(Export[Decision2Config], export), adapter, root)
                else:
                    peft_folder.write(export, adapter, root)
    return path
