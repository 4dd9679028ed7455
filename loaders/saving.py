"""Writes a module with its tokenizer, as a GGUF or a folder."""

import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from refzoo.ops.blocks import PLAIN_TYPES
from refzoo.ops.errors import RefzooError, blame, require

from .atomic import replacing_file, updating_folder
from .checkpoint import Export
from .destinations import file_destination, folder_destination
from .gguf_writer import BLOCK_KINDS
from .journal import recover
from .registry import Task, architecture_of
from .replaceable import replaced_files, require_model_file
from .scratch import PREFIX
from .sources import Source
from .tokenizer import Tokenizer
from .weights import report_faults, skeleton
from .wrappers import unwrapped_tree

FLOAT_KINDS = ("F32", "F16", "BF16")
SPELLINGS = {"FLOAT32": "F32", "FP32": "F32", "FLOAT16": "F16", "FP16": "F16", "BFLOAT16": "BF16"}


def is_gguf(path: Path) -> bool:
    """A GGUF is known by its name or the name that it links to; one that is being replaced, also by its first bytes."""
    with blame(path):
        if any(name.lower().endswith(".gguf") for name in (path.name, os.path.realpath(path))):
            return True
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"


def check_target(target: Source, quant: str | None, task: Task) -> tuple[Path, str | None]:
    """The path, and the tensor type that `quant` names. Worth calling before long work that ends in a save."""
    require(isinstance(target, str | os.PathLike) and os.fspath(target), f"the output must be a path, not {target!r}")
    path = Path(os.path.expanduser(os.fsdecode(target)))
    kind = None if quant is None else SPELLINGS.get(str(quant).upper(), str(quant).upper())
    with blame(path):
        is_weights = path.suffix.lower() == ".safetensors"
        require(not is_weights, "weights alone are not a checkpoint; give a folder or a .gguf name")
        if is_gguf(path):
            _require_writable(file_destination(path).parent)
            require_model_file(path)
            if kind is not None:
                require(kind in FLOAT_KINDS + BLOCK_KINDS, _other_tool(path, kind, task))
        else:
            _check_folder(path, task)
            cause = f"a folder holds {', '.join(FLOAT_KINDS)}"
            require(kind is None or kind in FLOAT_KINDS, f"{cause}; for {kind}, give a name that ends in .gguf")
    return path, kind


def _check_folder(path: Path, task: Task) -> None:
    if path.is_file():
        file_destination(path)  # A link to a stream is refused as what it is.
        raise RefzooError("this is a file; give a folder or a .gguf name")
    root = folder_destination(path)
    _require_writable(root)
    recover(root)
    if root == Path.cwd() and not (root / "config.json").exists():
        is_empty = all(entry.name.startswith(PREFIX) for entry in root.iterdir())
        require(is_empty, "this would put the model among the current folder's files; name a folder for it")
    replaced_files(path, (), task)


def _require_writable(folder: Path) -> None:
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    require(nearest.is_dir() and os.access(nearest, os.W_OK), f"cannot write in {nearest}")


def _other_tool(path: Path, kind: str, task: Task) -> str:
    if f"MOSTLY_{kind}" not in gguf.LlamaFileType.__members__ and kind not in gguf.GGMLQuantizationType.__members__:
        return f"the type {kind} is unknown; refzoo writes {', '.join(FLOAT_KINDS + BLOCK_KINDS)}"
    first = shlex.quote(str(path.with_suffix(".f32.gguf")))
    final = shlex.quote(str(path))
    if task == "speech":
        command = f"transcribe-quantize {first} {final} --quant {kind}  (llama-quantize does not know this model)"
    else:
        command = f"llama-quantize {first} {final} {kind}"
    return f"refzoo does not write {kind}. Save {first} as F32, then run:\n  {command}"


def save(
    module: Any,
    tokenizer: Tokenizer,
    metadata: dict[str, Any],
    target: Source,
    quant: str | None = None,
    additions: Mapping[str, Callable[[], Tensor]] | None = None,
) -> Path:
    """`additions` are added to the weights of those names as each is written, which is how LoRA is merged."""
    module = unwrapped_tree(module)
    cause = f"{type(module).__name__} is neither a model nor a wrapper that refzoo knows"
    require(hasattr(module, "config"), f"{target}: {cause}; save the model inside it")

    def tensor(name: str) -> Tensor:
        values = attrgetter(name)(module)
        return values + additions[name]() if additions and name in additions else values

    architecture = architecture_of(module.config)
    path, kind = check_target(target, quant, architecture.task)
    with blame(path):
        require(getattr(module.config, "encoder", True), "a model loaded with encoder=False cannot be saved")
        config, shapes = _checked_shapes(module)
        dtype = next(module.parameters()).dtype
        kind = kind or next((name for name in FLOAT_KINDS if PLAIN_TYPES[name] == dtype), "F32")
        export = Export(config, shapes, tensor, kind, tokenizer, metadata)
        if is_gguf(path):
            with replacing_file(path) as file:
                architecture.gguf.write(export, file)
        else:
            with updating_folder(path, partial(replaced_files, task=architecture.task)) as root:
                architecture.folder.write(export, root)
    return path


def _has(module: Any, name: str) -> bool:
    path, _, leaf = name.rpartition(".")
    try:
        owner = module.get_submodule(path)
    except AttributeError:
        return False
    return hasattr(type(owner), leaf) or getattr(owner, leaf, None) is not None  # a packed weight is a property


def _checked_shapes(module: Any) -> tuple[Any, dict[str, tuple[int, ...]]]:
    """The config and the tensors to write. What a user added, removed or resized would be lost, so it is refused."""
    config, tie = module.config, architecture_of(module.config).tied
    shapes = {name: tuple(like.shape) for name, like in skeleton(config).state_dict().items()}
    held = dict(module.named_parameters(remove_duplicate=False))
    faults = {
        "missing": [name for name in shapes if not _has(module, name)],
        "surplus (merge adapters first)": [name for name in held if name not in shapes],
        "misshapen": [name for name, values in held.items() if shapes.get(name, values.shape) != values.shape],
    }
    report_faults("the module no longer fits its config", faults)
    if tie:
        head, embedding = attrgetter(*tie)(module)
        may_tie = config.tie_word_embeddings or architecture_of(config).task == "speech"
        config = replace(config, tie_word_embeddings=may_tie and (head is embedding or torch.equal(head, embedding)))
        if config.tie_word_embeddings:
            del shapes[tie[0]]
    return config, shapes
