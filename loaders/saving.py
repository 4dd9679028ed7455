"""Writes a module with its tokenizer, as a GGUF or a folder."""

import os
import shlex
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor, nn

from refzoo.models import ModelConfig, ModelModule, TiedConfig, backbone_of
from refzoo.ops.errors import RefzooError, blame, require
from refzoo.ops.watching import is_watched

from .checkpoint import Export
from .containers.atomic import replacing_file, updating_folder
from .containers.destinations import file_destination, folder_destination
from .containers.gguf_writer import BLOCK_KINDS
from .containers.journal import recover
from .containers.scratch import PREFIX
from .containers.sources import Source
from .containers.user_paths import user_path
from .dtypes import KINDS, find_dtype
from .edits import EDITS_LISTED, edits, has_weight
from .extras import require_extra
from .other_keys import OtherKeys
from .plain_numbers import plain_tree
from .quantiser import ALIASES, LLAMA_KINDS, NEED_IMPORTANCES, quantised, require_room
from .registry import Task, Tie, architecture_of
from .replaceable import own_tokenizer_files, replaced_files, require_model_file
from .tokenizers.tokenizer import Tokenizer
from .weights import report_faults, skeleton
from .wrappers import unwrapped_tree

FLOAT_KINDS = ("F32", "F16", "BF16")
OWN_KINDS = FLOAT_KINDS + BLOCK_KINDS  # those that need no other program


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
    target: Source, quant: str | None, config: ModelConfig, tokenizer: Tokenizer | None = None
) -> tuple[Path, str | None]:
    """The path, and the tensor type that `quant` names. Worth calling before long work that ends in a save."""
    path = output_path(target)
    kind = None if quant is None else parse_kind(quant)
    architecture = architecture_of(config)
    task = architecture.task
    with blame(path):
        if is_gguf(path):
            folder = require_writable(file_destination(path).parent)
            require_model_file(path)
            lost = architecture.lost_in_gguf(config)
            require(not lost, f"a GGUF would lose {', and '.join(lost)}; save a folder instead")
            if kind is not None and kind not in OWN_KINDS:
                _require_llama_cpp(path, kind, config)
                require_room(config, folder)
        else:
            _check_folder(path, task, tokenizer)
            cause = f"a folder holds {', '.join(FLOAT_KINDS)}"
            require(kind is None or kind in FLOAT_KINDS, f"{cause}; for {kind}, give a name that ends in .gguf")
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


def _check_folder(path: Path, task: Task, tokenizer: Tokenizer | None) -> None:
    if path.is_file():
        file_destination(path)  # A link to a stream is refused as what it is.
        raise RefzooError("this is a file; give a folder or a .gguf name")
    root = folder_destination(path)
    require_writable(root)
    recover(root)
    if root == Path.cwd() and not (root / "config.json").exists():
        is_empty = all(entry.name.startswith(PREFIX) for entry in root.iterdir())
        require(is_empty, "this would put the model among the current folder's files; name a folder for it")
    replaced_files(path, (), task, own_tokenizer_files(path, tokenizer))


def require_writable(folder: Path) -> Path:
    """Gives the nearest folder that exists."""
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    require(nearest.is_dir() and os.access(nearest, os.W_OK), f"cannot write in {nearest}")
    return nearest


def _require_llama_cpp(path: Path, kind: str, config: ModelConfig) -> None:
    """Refuses a type that llama.cpp's quantiser cannot make of this model here, and says what else would."""
    is_text = backbone_of(config) is not None
    written = OWN_KINDS + LLAMA_KINDS if is_text else OWN_KINDS
    choices = f"refzoo writes {', '.join(written)}"
    is_known = f"MOSTLY_{kind}" in gguf.LlamaFileType.__members__ or kind in gguf.GGMLQuantizationType.__members__
    require(is_known, f"the type {kind} is unknown; {choices}")
    if is_text and kind in NEED_IMPORTANCES:
        by_hand = _by_hand(path, kind, config, "--imatrix imatrix.gguf ")
        raise RefzooError(f"{kind} needs an importance matrix, which refzoo does not make; {choices}{by_hand}")
    by_hand = _by_hand(path, kind, config)
    require(kind in written, f"refzoo does not write {kind} for this model; {choices}{by_hand}")
    try:
        require_extra("llama", f"writing {kind}")
    except RefzooError as error:
        raise RefzooError(f"{error}{by_hand}") from None


def _by_hand(path: Path, kind: str, config: ModelConfig, options: str = "") -> str:
    """Lines to end a refusal with. There are none where no tool would take the file or the type."""
    quantiser = architecture_of(config).quantiser
    if quantiser is None or f"MOSTLY_{kind}" not in gguf.LlamaFileType.__members__:
        return ""
    first = shlex.quote(str(path.with_suffix(".f32.gguf")))
    command = quantiser.format(options=options, source=first, target=shlex.quote(str(path)), kind=kind)
    return f"\nOr save {first} as F32, then run:\n  {command}"


def save(
    module: nn.Module,
    tokenizer: Tokenizer,
    metadata: dict[str, Any],
    target: Source,
    quant: str | None = None,
    additions: Mapping[str, Callable[[], Tensor]] | None = None,
    other_keys: OtherKeys | None = None,
) -> Path:
    """`additions` are added to the weights of those names as each is written, which is how LoRA is merged."""
    model = unwrapped_tree(module)
    if not isinstance(model, ModelModule):
        cause = f"{type(model).__name__} is neither a model nor a wrapper that refzoo knows"
        raise RefzooError(f"{target}: {cause}; save the model inside it")

    def tensor(name: str) -> Tensor:
        values: Tensor = attrgetter(name)(model)
        return values + additions[name]() if additions and name in additions else values

    architecture = architecture_of(model.config)
    path, kind = check_target(target, quant, model.config, tokenizer)
    with blame(path):
        shapes = _checked_shapes(model)
        config = plain_tree(model.config)
        if architecture.tie and isinstance(config, TiedConfig):
            config = replace(config, tie_word_embeddings=_is_tied(architecture.tie, config, tensor))
            if config.tie_word_embeddings:
                del shapes[architecture.tie.head]
        kept = KINDS.get(next(model.parameters()).dtype)
        kind = kind or (kept if kept in FLOAT_KINDS else "F32")
        export = Export(config, shapes, tensor, kind, tokenizer, plain_tree(metadata), other_keys or OtherKeys())
        if is_gguf(path):
            _write_gguf(export, path)
        else:
            tokenizer_files = own_tokenizer_files(path, tokenizer)
            leaving = partial(replaced_files, task=architecture.task, tokenizer_files=tokenizer_files)
            with updating_folder(path, leaving) as root:
                architecture.folder.write(export, root)
    _warn_of_long_factors(config, path)
    hooks = [f"{path or 'the model'} has a hook" for path, part in model.named_modules() if is_watched([part])]
    if lost := edits(model) + hooks:
        cause = f"a checkpoint holds the config and the weights, and so not these edits ({len(lost)})"
        warnings.warn(f"{path}: {cause}: {'; '.join(lost[:EDITS_LISTED])}", stacklevel=3)
    return path


def _write_gguf(export: Export[ModelConfig], path: Path) -> None:
    dialect = architecture_of(export.config).gguf
    with replacing_file(path) as file:
        if export.kind in OWN_KINDS:
            dialect.write(export, file)
        else:
            with quantised(export, file.parent) as ready:
                dialect.write(ready, file)


def _warn_of_long_factors(config: ModelConfig, path: Path) -> None:
    """No file stores the context, and without one the file would load with LongRoPE's short factors."""
    backbone = backbone_of(config)
    if backbone and backbone.rope.longrope and backbone.rope.longrope.is_long:
        advice = f"load it with context={backbone.context} or --context {backbone.context}"
        warnings.warn(f"{path}: the model ran with LongRoPE's long factors; to run the file so, {advice}", stacklevel=4)


def _is_tied(tie: Tie, config: TiedConfig, tensor: Callable[[str], Tensor]) -> bool:
    if not (config.tie_word_embeddings or tie.follows_values):
        return False
    head = tensor(tie.head)
    embedding = tensor(tie.embedding)
    return head is embedding or torch.equal(head, embedding)


def _checked_shapes(module: ModelModule) -> dict[str, tuple[int, ...]]:
    """The tensors to write. What a user added, removed or resized would be lost, so it is refused."""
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
    return shapes
