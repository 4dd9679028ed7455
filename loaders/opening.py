"""Opens a container as a checkpoint. An adapter is opened together with its base."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from refzoo.models import TiedConfig, backbone_of
from refzoo.models.heads import PooledConfig
from refzoo.ops.errors import RefzooError, blame, require

from .adapters import adapter_heads, decision_adapter, lora_gguf, peft_folder
from .checkpoint import BaseName, Checkpoint, Weights
from .containers.folders import Folder
from .containers.portable import located_source
from .containers.sources import Gguf, Source, fingerprint, resolve_source
from .dialects.folder_writer import read_own_metadata
from .dialects.heads import decision_gguf
from .dialects.text.family import refuse_model_type
from .dialects.text.quantised_folder import fp8_block
from .lora import BASE_FINGERPRINT, Adapter
from .registry import architecture_for, architecture_in, architecture_of
from .tables import Row
from .tokenizers import tokenizer_folder, tokenizer_gguf
from .tokenizers.tokenizer import Tokenizer

GIVE_BASE = "give its base with base= or --base"


def read_checkpoint(
    container: Gguf | Folder, base: Source | BaseName | None = None, headers_only: bool = False, task: str | None = None
) -> Checkpoint:
    """`base` stands in for the one that an adapter names. With `headers_only`, that base's weights are not fetched.

    `task` opens the file for another task than its own.
    """
    with blame(container):
        named = _named_base(container)
        if named is None:
            require(base is None, "base is for an adapter, and this is a whole model; leave it out")
            return _read_whole(container, task)
        expected = _own_metadata(container).get(BASE_FINGERPRINT) if base is None else None
        if expected:  # Any other adapter's path starts from the current folder, as in peft.
            file = container.path if isinstance(container, Gguf) else container.root / peft_folder.CONFIG
            named = BaseName(located_source(named.source, file))
        open_base = partial(_open_base, named if base is None else base, expected, headers_only)
        if isinstance(container, Folder) and decision_adapter.recognise(container):
            require(
                task is None or architecture_for(task).task == "decision", "this is a decision model; leave out task"
            )
            return _adapted(*decision_adapter.read(container, open_base()))
        return _read_lora(container, task, open_base)


def _read_lora(container: Gguf | Folder, task: str | None, open_base: Callable[[str | None], Checkpoint]) -> Checkpoint:
    if isinstance(container, Gguf):
        below = open_base(task)
    else:  # A classifier's base may be a language model, which could not be opened for that task.
        below = open_base(None if peft_folder.classifies(container) else task or adapter_heads.own_task(container))
    adapter = _read_adapter(container, below)
    metadata = {key: value for key, value in below.metadata.items() if key != "name"}
    metadata |= _own_metadata(container)
    checkpoint = replace(below, container=container, metadata=metadata, base=below)
    if isinstance(container, Folder):
        checkpoint = adapter_heads.with_own_head(container, checkpoint, adapter)
    found = architecture_of(checkpoint.config).task
    require(found == architecture_for(task or found).task, f"this adapter is for the task {found}; leave out task")
    if isinstance(checkpoint.config, PooledConfig):
        advice = "merge it first, with `refzoo convert --task text`, and open the result for its task"
        require(not adapter.changes("lm_head.weight"), f"the adapter changes the language head; {advice}")
    return _adapted(checkpoint, adapter)


def _own_metadata(adapter: Gguf | Folder) -> dict[str, Any]:
    if isinstance(adapter, Gguf):
        return lora_gguf.own_metadata(adapter)
    file = "config.json" if decision_adapter.recognise(adapter) else peft_folder.OWN_FILE
    with adapter.settings(file, optional=True) as settings:
        return read_own_metadata(settings)


def _named_base(container: Gguf | Folder) -> BaseName | None:
    """None for a whole model."""
    if isinstance(container, Gguf):
        return lora_gguf.base_name(container) if lora_gguf.recognise(container) else None
    if peft_folder.recognise(container):
        return peft_folder.base_name(container)
    return decision_adapter.base_name(container) if decision_adapter.recognise(container) else None


def _read_whole(container: Gguf | Folder, task: str | None) -> Checkpoint:
    name = _declared_type(container)
    own = architecture_in(container)
    if not own:
        raise refuse_model_type(name)
    wanted = own if task is None else architecture_for(task)
    cause = f"this file is for the task {own.task}, and cannot be opened for {wanted.task}"
    require(wanted is own or own.task in wanted.also_reads, f"{cause}; leave out task")
    if isinstance(container, Gguf) and wanted is not own and wanted.task == "text":
        raise RefzooError(f"a GGUF for the task {own.task} may have lost its language head; open the model's folder")
    return wanted.gguf.read(container) if isinstance(container, Gguf) else wanted.folder.read(container)


def _declared_type(container: Gguf | Folder) -> str:
    if isinstance(container, Gguf):
        return container.architecture
    require("config.json" in container, "there is no config.json and no GGUF here; give a model's folder")
    with container.settings("config.json") as settings:
        fp8_block(container, settings)  # Any other quantisation is refused here, whatever the architecture.
        return settings.get("model_type", str, "")


def _open_base(
    chosen: Source | BaseName, expected: str | None, headers_only: bool, task: str | None = None
) -> Checkpoint:
    """`expected` is the fingerprint that the base must have."""
    source, revision = chosen if isinstance(chosen, BaseName) else (chosen, None)
    require(source, f"this is an adapter that names no base; {GIVE_BASE}")
    try:
        opened = resolve_source(source, headers_only, revision=revision)
        with blame(opened.container):
            require(_named_base(opened.container) is None, "this is an adapter too")
            is_same = not expected or fingerprint(opened.container) == expected
            require(is_same, "its weights have changed since the adapter was trained")
            return replace(_read_whole(opened.container, task), origin=BaseName(opened.source, opened.revision))
    except RefzooError as error:
        raise RefzooError(f"this is an adapter, and its base cannot be opened ({error}); {GIVE_BASE}") from None


def _read_adapter(container: Gguf | Folder, base: Checkpoint) -> Adapter:
    config = base.config
    backbone = backbone_of(config) if architecture_of(config).takes_text_adapters else None
    if isinstance(container, Folder):
        return peft_folder.read(container, backbone)
    if backbone is None:
        raise RefzooError(f"a LoRA GGUF is for a language model, and its base is a {config.model_type}")
    return lora_gguf.read(container, backbone)


def _adapted(checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    """An adapter that changes one of two tied weights leaves the other as it was, which unties them."""
    config = checkpoint.config
    tie = architecture_of(config).tie
    untie = tie if tie and (adapter.changes(tie.head) or adapter.changes(tie.embedding)) else None
    was_tied = isinstance(config, TiedConfig) and config.tie_word_embeddings
    if untie and isinstance(config, TiedConfig):
        config = replace(config, tie_word_embeddings=False)

    def weights() -> Weights:
        below = checkpoint.weights()
        tensors = dict(below.tensors)
        if untie:
            head, embedding = below.row(untie.head).name, below.row(untie.embedding).name
            if was_tied and embedding in tensors:
                tensors.setdefault(head, tensors[embedding])
        # A replaced tensor keeps its place in the base's table, but has our layout.
        tensors |= {below.row(name).name: tensor for name, tensor in adapter.replaced.items()}

        def row(name: str) -> Row:
            return Row(below.row(name).name) if name in adapter.replaced else below.row(name)

        skipped = {f"the adapter for {part}": count for part, count in adapter.skipped.items()}
        return Weights(tensors, row, {**below.skipped, **skipped})

    ties_equal_copies = checkpoint.ties_equal_copies and not untie
    return replace(checkpoint, config=config, weights=weights, adapter=adapter, ties_equal_copies=ties_equal_copies)


def read_tokenizer(container: Gguf | Folder, base: Checkpoint | None = None) -> Tokenizer:
    """An adapter has the tokenizer of its `base`, unless it brings its own."""
    if isinstance(container, Gguf):
        if base:
            return read_tokenizer(base.container)
        return tokenizer_gguf.read_tokenizer(decision_gguf.with_true_pre_tokenizer(container))
    if base and "tokenizer.json" not in container:
        return tokenizer_folder.with_settings(read_tokenizer(base.container), container)
    own = tokenizer_folder.read_tokenizer(container)
    if base and peft_folder.recognise(container) and _has_tokenizer(base.container):
        # peft saves no generation settings, which may name further end tokens.
        below = read_tokenizer(base.container)
        own.end_ids = tuple(dict.fromkeys((*own.end_ids, *below.end_ids)))
        own.chat_template = own.chat_template or below.chat_template
    return own


def _has_tokenizer(container: Gguf | Folder) -> bool:
    if isinstance(container, Gguf):
        return "tokenizer.ggml.tokens" in container.metadata
    return "tokenizer.json" in container


def open_tokenizer(container: Gguf | Folder, base: Source | None = None) -> Tokenizer:
    """Any file's tokenizer, whether or not refzoo runs its model."""
    is_adapter = lora_gguf.recognise(container) if isinstance(container, Gguf) else peft_folder.recognise(container)
    if is_adapter or base is not None:
        return read_tokenizer(container, read_checkpoint(container, base, headers_only=True).base)
    return read_tokenizer(container)
