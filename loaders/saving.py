"""Writes a module with its tokenizer, as a GGUF or a folder."""

import json
import os
import shlex
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path, PureWindowsPath
from typing import Any

import gguf
import torch
from torch import Tensor, nn

from refzoo.models import ModelConfig, ModelModule, TiedConfig, backbone_of
from refzoo.ops.errors import RefzooError, blame, require
from refzoo.ops.watching import is_watched

from .checkpoint import Export
from .containers.atomic import replacing_file, require_no_unfinished_save, updating_folder
from .containers.gguf_writer import BLOCK_KINDS
from .containers.portable import portable_source
from .containers.sources import Source
from .containers.user_paths import file_destination, folder_destination, nearest_folder, user_path
from .dtypes import KINDS, find_dtype
from .edits import EDITS_LISTED, edits, has_weight
from .extras import require_extra
from .lora import BASE_FINGERPRINT
from .origin import IN_MEMORY, Origin
from .plain_numbers import plain
from .quantiser import ALIASES, LLAMA_KINDS, NEED_IMPORTANCES, quantised, require_room
from .registry import Tie, architecture_of
from .replaceable import own_tokenizer_files, replaced_files, require_model_file, require_nothing_lost
from .rounding import MERGED_INTO, coarse_kinds, kept_matrices, require_changes_kept, require_merge_kept
from .shards import Gather, by_first_process, without_fsdp
from .tokenizers.tokenizer import Tokenizer
from .weights import report_faults, skeleton
from .wrappers import unwrapped_tree

FLOAT_KINDS = ("F32", "F16", "BF16")
OWN_KINDS = FLOAT_KINDS + BLOCK_KINDS  # those that need no other program
CONTEXT = "chosen_context"  # This metadata key holds the context, which selects LongRoPE's short or long factors.


def is_gguf(path: Path) -> bool:
    """A GGUF is known by its name or the name that it links to; one that is being replaced, also by its first bytes."""
    with blame(path):
        if any(name.lower().endswith(".gguf") for name in (path.name, os.path.realpath(path))):
            return True
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"


def check_target(
    target: Source,
    quant: str | None,
    config: ModelConfig,
    tokenizer: Tokenizer | None = None,
    origin: Origin = IN_MEMORY,
) -> tuple[Path, str | None]:
    """The path, and the tensor type that `quant` names. Worth calling before long work that ends in a save."""
    path = output_path(target)
    kind = None if quant is None else parse_kind(quant)
    architecture = architecture_of(config)
    task = architecture.task
    with blame(path):
        if is_gguf(path):
            file_destination(path)
            require_model_file(path)
            lost = architecture.lost_in_gguf(config)
            require(not lost, f"a GGUF would lose {', and '.join(lost)}; save a folder instead")
            if kind is not None and kind not in (*OWN_KINDS, origin.kind):
                _require_llama_cpp(path, kind, config)
        else:
            require_no_unfinished_save(folder_destination(path))
            replaced_files(path, (), task, own_tokenizer_files(path, tokenizer))
            cause = f"a folder holds {', '.join(FLOAT_KINDS)}"
            require(kind is None or kind in FLOAT_KINDS, f"{cause}; for {kind}, give a name that ends in .gguf")
        require_nothing_lost(path, task, origin.stored, bool(origin.adapter))
    return path, kind


def output_path(target: Source) -> Path:
    require(isinstance(target, str | os.PathLike) and os.fspath(target), f"the output must be a path, not {target!r}")
    path = user_path(os.fsdecode(target))
    is_weights = path.suffix.lower() == ".safetensors"
    require(not is_weights, f"{path}: weights alone are not a checkpoint; give a folder or a .gguf name")
    return path


def parse_kind(quant: str) -> str:
    dtype = find_dtype(quant)
    name = str(quant).upper()
    return KINDS[dtype] if dtype else ALIASES.get(name, name)


def _require_llama_cpp(path: Path, kind: str, config: ModelConfig) -> None:
    """Refuses a type that cannot be written here, with the command that writes it by hand if there is one."""
    written = OWN_KINDS + LLAMA_KINDS if backbone_of(config) else OWN_KINDS
    cause = f"refzoo does not write {kind} for this model"
    options = ""
    if kind in NEED_IMPORTANCES:
        cause = f"{kind} needs an importance matrix, which refzoo does not make"
        options = "--imatrix imatrix.gguf "
    try:
        require(kind in written, f"{cause}; it writes {', '.join(written)}")
        require_extra("llama", f"writing {kind}")
    except RefzooError as error:
        quantiser = architecture_of(config).quantiser
        if quantiser is None or f"MOSTLY_{kind}" not in gguf.LlamaFileType.__members__:
            raise
        first = shlex.quote(str(path.with_suffix(".f32.gguf")))
        command = quantiser.format(options=options, source=first, target=shlex.quote(str(path)), kind=kind)
        raise RefzooError(f"{error}\nOr save {first} as F32, then run:\n  {command}") from None
    require_room(config, nearest_folder(file_destination(path)))


def save(
    module: nn.Module,
    tokenizer: Tokenizer,
    metadata: dict[str, Any],
    target: Source,
    quant: str | None,
    origin: Origin,
    merges: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
) -> Path:
    """`merges` are applied to the weights of those names as each is written, which is how LoRA is merged.

    If the module is sharded, every process calls this, and the first writes.
    """
    model = unwrapped_tree(without_fsdp(module))
    if not isinstance(model, ModelModule):
        cause = f"{type(model).__name__} is neither a model nor a wrapper that refzoo knows"
        raise RefzooError(f"{target}: {cause}; save the model inside it")

    def write(gather: Gather) -> Path:
        def tensor(name: str) -> Tensor:
            values = gather(attrgetter(name)(model))
            return merges[name](values) if merges and name in merges else values

        return _write(model, tensor, tokenizer, metadata, target, quant, origin, bool(origin.adapter or merges))

    path = by_first_process(model.parameters(), write)
    if hooked := [name or "the model" for name, part in model.named_modules() if is_watched([part])]:
        listed = "; ".join(hooked[:EDITS_LISTED])
        warnings.warn(f"{path}: a checkpoint holds no hooks, and these have one: {listed}", stacklevel=3)
    return path


def _write(
    model: ModelModule,
    tensor: Callable[[str], Tensor],
    tokenizer: Tokenizer,
    metadata: dict[str, Any],
    target: Source,
    quant: str | None,
    origin: Origin,
    is_merged: bool,
) -> Path:
    architecture = architecture_of(model.config)
    path, kind = check_target(target, quant, model.config, tokenizer, origin)
    with blame(path):
        shapes = checked_shapes(model)
        config = model.config
        if architecture.tie and isinstance(config, TiedConfig):
            config = replace(config, tie_word_embeddings=_is_tied(architecture.tie, config, tensor))
            if config.tie_word_embeddings:
                del shapes[architecture.tie.head]
        own_kind = KINDS.get(next(model.parameters()).dtype)
        kind = kind or (own_kind if own_kind in FLOAT_KINDS else "F32")
        kept = kept_matrices(shapes, tensor, origin.stored) if kind == origin.kind and kind not in FLOAT_KINDS else {}
        metadata = shared_metadata(metadata, config, path if is_gguf(path) else path / "config.json")
        if not kept:
            require_merge_kept(kind, metadata.get(MERGED_INTO, ()))
            if is_merged and (coarse := coarse_kinds(origin.stored)):
                metadata[MERGED_INTO] = coarse
        export = Export(config, shapes, tensor, kind, tokenizer, metadata, origin.other_keys, kept=kept)
        stored = {} if kind == "F32" or kept else origin.stored  # Where nothing is rounded, nothing need be compared.
        if is_gguf(path):
            needs_llama_cpp = kind not in OWN_KINDS and not kept
            if needs_llama_cpp:
                _require_llama_cpp(path, kind, config)
            with replacing_file(path) as file:
                with quantised(export, file.parent) if needs_llama_cpp else nullcontext(export) as ready:
                    architecture.gguf.write(ready, file)
                require_changes_kept(export, stored, file)
        else:
            tokenizer_files = own_tokenizer_files(path, tokenizer)
            stale_files = partial(replaced_files, task=architecture.task, tokenizer_files=tokenizer_files)
            with updating_folder(path, stale_files) as root:
                architecture.folder.write(export, root)
                require_changes_kept(export, stored, root)
    return path


def shared_metadata(metadata: dict[str, Any], config: ModelConfig, file: Path) -> dict[str, Any]:
    """What `file` says of the model. It has no folder of the user's and no trace of a training row."""
    left_out = ("trained_rows", BASE_FINGERPRINT, CONTEXT)
    shared: dict[str, Any] = {key: plain(value) for key, value in metadata.items() if key not in left_out}
    with suppress(KeyError, TypeError, ValueError):  # There is no record of training, or it is another program's.
        record = json.loads(shared["training"])
        base = record["base"]
        if os.path.isabs(base) and os.path.exists(base):
            base = portable_source(base, file)
        elif PureWindowsPath(base).anchor or base.startswith(("~", ".")):  # That class reads every system's paths.
            base = PureWindowsPath(base).name
        shared["training"] = json.dumps(record | {"base": base})
    backbone = backbone_of(config)
    if backbone and backbone.rope.longrope and (backbone.rope.longrope.is_long or CONTEXT in metadata):
        shared[CONTEXT] = backbone.context
    return shared


def _is_tied(tie: Tie, config: TiedConfig, tensor: Callable[[str], Tensor]) -> bool:
    if not (config.tie_word_embeddings or tie.follows_values):
        return False
    head = tensor(tie.head)
    embedding = tensor(tie.embedding)
    return head is embedding or torch.equal(head, embedding)


def checked_shapes(module: ModelModule) -> dict[str, tuple[int, ...]]:
    """The tensors to write. What a user added, removed, resized or replaced would be lost, so it is refused."""
    shapes = {name: tuple(like.shape) for name, like in skeleton(module.config).state_dict().items()}
    held = {
        name: weight
        for name, weight in module.named_parameters(remove_duplicate=False)
        if weight.numel()  # A packed layer has an empty one in its weight's place.
    }
    faults = {
        "missing": [name for name in shapes if not has_weight(module, name)],
        "surplus (merge adapters first)": [name for name in held if name not in shapes],
        "misshapen": [name for name, weight in held.items() if shapes.get(name, weight.shape) != weight.shape],
    }
    report_faults("the module no longer fits its config", faults)
    lost = edits(module)
    cause = f"a checkpoint holds a config and weights, and would lose these edits: {'; '.join(lost[:EDITS_LISTED])}"
    require(not lost, f"{cause}; undo them, state them in module.config, or keep the module with torch.save")
    return shapes
