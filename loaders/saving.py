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

from refzoo.models import ModelConfig, ModelModule, TiedConfig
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
from .other_keys import OtherKeys
from .plain_numbers import plain_tree
from .registry import ARCHITECTURES, Task, Tie, architecture_of
from .replaceable import own_tokenizer_files, replaced_files, require_model_file
from .tokenizers.tokenizer import Tokenizer
from .weights import report_faults, skeleton
from .wrappers import unwrapped_tree

FLOAT_KINDS = ("F32", "F16", "BF16")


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
    require(isinstance(target, str | os.PathLike) and os.fspath(target), f"the output must be a path, not {target!r}")
    path = user_path(os.fsdecode(target))
    kind = None if quant is None else _kind(quant)
    architecture = architecture_of(config)
    task = architecture.task
    with blame(path):
        is_weights = path.suffix.lower() == ".safetensors"
        require(not is_weights, "weights alone are not a checkpoint; give a folder or a .gguf name")
        if is_gguf(path):
            _require_writable(file_destination(path).parent)
            require_model_file(path)
            lost = architecture.lost_in_gguf(config)
            require(not lost, f"a GGUF would lose {', and '.join(lost)}; save a folder instead")
            if kind is not None:
                require(kind in FLOAT_KINDS + BLOCK_KINDS, _other_tool(path, kind, task))
        else:
            _check_folder(path, task, tokenizer)
            cause = f"a folder holds {', '.join(FLOAT_KINDS)}"
            require(kind is None or kind in FLOAT_KINDS, f"{cause}; for {kind}, give a name that ends in .gguf")
    return path, kind


def _kind(quant: str) -> str:
    dtype = find_dtype(quant)
    return KINDS[dtype] if dtype else str(quant).upper()


def _check_folder(path: Path, task: Task, tokenizer: Tokenizer | None) -> None:
    if path.is_file():
        file_destination(path)  # A link to a stream is refused as what it is.
        raise RefzooError("this is a file; give a folder or a .gguf name")
    root = folder_destination(path)
    _require_writable(root)
    recover(root)
    if root == Path.cwd() and not (root / "config.json").exists():
        is_empty = all(entry.name.startswith(PREFIX) for entry in root.iterdir())
        require(is_empty, "this would put the model among the current folder's files; name a folder for it")
    replaced_files(path, (), task, own_tokenizer_files(path, tokenizer))


def _require_writable(folder: Path) -> None:
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    require(nearest.is_dir() and os.access(nearest, os.W_OK), f"cannot write in {nearest}")


def _other_tool(path: Path, kind: str, task: Task) -> str:
    if f"MOSTLY_{kind}" not in gguf.LlamaFileType.__members__ and kind not in gguf.GGMLQuantizationType.__members__:
        return f"the type {kind} is unknown; refzoo writes {', '.join(FLOAT_KINDS + BLOCK_KINDS)}"
    first = shlex.quote(str(path.with_suffix(".f32.gguf")))
    final = shlex.quote(str(path))
    quantiser = next(known.quantiser for known in ARCHITECTURES if known.task == task)
    command = quantiser.format(source=first, target=final, kind=kind)
    return f"refzoo does not write {kind}. Save {first} as F32, then run:\n  {command}"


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
            with replacing_file(path) as file:
                architecture.gguf.write(export, file)
        else:
            tokenizer_files = own_tokenizer_files(path, tokenizer)
            leaving = partial(replaced_files, task=architecture.task, tokenizer_files=tokenizer_files)
            with updating_folder(path, leaving) as root:
                architecture.folder.write(export, root)
    hooks = [f"{path or 'the model'} has a hook" for path, part in model.named_modules() if is_watched([part])]
    if lost := edits(model) + hooks:
        cause = f"a checkpoint holds the config and the weights, and so not these edits ({len(lost)})"
        warnings.warn(f"{path}: {cause}: {'; '.join(lost[:EDITS_LISTED])}", stacklevel=3)
    return path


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
