"""A port's tensors, from whatever it wrote."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from refzoo.loaders.containers.json_files import read_json
from refzoo.loaders.containers.magic import container_kind
from refzoo.loaders.containers.safetensors_reader import open_safetensors
from refzoo.loaders.containers.sources import Gguf, Source, open_source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.ops.blocks import PLAIN_TYPES
from refzoo.ops.errors import RefzooError, blame, require

from .arithmetic import GGML, GGML_FLOAT32_CACHE, Arithmetic
from .arrays import HIDDEN_STATES, ArrayLike, as_tensor, from_mapping
from .inputs import MASK_KEY, PROMPT_KEYS, TOKEN_KEYS
from .llama_live import run_live
from .llama_logits import RESULTS_TENSORS, read_last_logits, read_results
from .numpy_files import read_numpy
from .replies import Reply, is_reply, parse_reply
from .routing import is_choices
from .runs import Run, split_key
from .stored_golden import Golden
from .transcribe_cpp import HARMLESS, as_transcribe_cpp, read_dump

ACCEPTED = (
    "a safetensors, .npz or GGUF file, a folder of .npy or .bin, a server's reply as .json, "
    "a transcribe.cpp dump, or llama.cpp's saved logits"
)
RAW = ".bin"
GivenCandidate = Source | Mapping[str, object] | Sequence[object]


@dataclass(frozen=True)
class Candidate:
    tensors: dict[str, Tensor]
    arithmetic: Arithmetic | None = None  # where the backend is known
    differences: Callable[[Run], AbstractContextManager[object]] = nullcontext  # makes the reference differ as it does
    note: str = ""
    reply: Reply | None = None  # where the port gave tokens, and no tensors


def read_candidate(source: GivenCandidate, golden: Golden) -> Candidate:
    if isinstance(source, Mapping | list | tuple):
        return _from_value(source, golden)
    if not isinstance(source, str | os.PathLike):
        raise RefzooError(f"a candidate is a dict of tensors, or {ACCEPTED}")
    path = user_path(source)
    with blame(path):
        require(path.exists(), f"no such file or folder; a candidate is {ACCEPTED}")
        return _from_folder(path, golden) if path.is_dir() else _from_file(path, golden)


def _from_value(value: object, golden: Golden) -> Candidate:
    if _holds_arrays(value):
        value = {HIDDEN_STATES: value}
    if isinstance(value, Mapping):
        has_tensors = any(key in golden.stored or _holds_arrays([given]) for key, given in value.items())
        if has_tensors or not is_reply(value):
            return Candidate(from_mapping(value, golden.about.run_class.pass_names))
    return Candidate({}, reply=parse_reply(value))


def _holds_arrays(value: object) -> bool:
    """Whether it is a list of arrays, or of tuples of them."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return (isinstance(value[0], ArrayLike) and bool(value[0].shape)) or _holds_arrays(value[0])


def read_arrays(paths: Sequence[Path], expected_values: int) -> dict[str, Tensor]:
    """The tensors of .npz, .npy and raw .bin files."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        is_raw = path.suffix.lower() == RAW
        arrays = {path.stem: _read_raw(path)} if is_raw else read_numpy(path, expected_values)
        for key, array in arrays.items():
            require(key not in tensors, f"{key!r} is saved twice; remove {path.name} or the other file")
            tensors[key] = as_tensor(array)
    return tensors


def array_files(root: Path) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.suffix.lower() in (".npy", RAW) and path.is_file())


def _read_raw(path: Path) -> np.ndarray:
    """float32 values, or for ids also int32, which as float32 would be too small to be whole numbers."""
    with blame(path):
        require(path.stat().st_size % 4 == 0, "its size is not that of a whole number of float32 values")
        values = np.fromfile(path, "<f4")
    holds_ids = path.stem.endswith((*PROMPT_KEYS, *TOKEN_KEYS, MASK_KEY)) or is_choices(path.stem)
    return values.view("<i4") if holds_ids and np.any(values != np.trunc(values)) else values


def _from_folder(root: Path, golden: Golden) -> Candidate:
    if any(root.glob("*.f32")):
        return Candidate(read_dump(root), GGML, as_transcribe_cpp, HARMLESS)
    logits_files = [path for path in root.glob("llamacpp-*.bin") if not path.stem.endswith("-tokens")]
    if logits_files and not any(root.glob("*.npy")):
        require(len(logits_files) == 1, "it has several models' logits; name one .bin file")
        return _from_file(logits_files[0], golden)
    files = array_files(root)
    require(files, f"a candidate is {ACCEPTED}")
    return Candidate(read_arrays(files, golden.values))


def _from_file(path: Path, golden: Golden) -> Candidate:
    suffix = path.suffix.lower()
    if suffix in (".npz", ".npy"):
        return Candidate(read_arrays([path], golden.values))
    if suffix == ".json":
        return _from_value(read_json(path), golden)
    if suffix == RAW:
        return Candidate(read_last_logits(path, golden), GGML)
    with path.open("rb") as file:
        kind = container_kind(file)
    return _from_safetensors(path) if kind == "safetensors" else _from_gguf(path, golden)


def _from_safetensors(path: Path) -> Candidate:
    """Each tensor keeps its dtype, which tells the port's arithmetic."""
    _, stored = open_safetensors(path)
    return Candidate({key: tensor.read(PLAIN_TYPES.get(tensor.kind, torch.float32)) for key, tensor in stored.items()})


def _from_gguf(path: Path, golden: Golden) -> Candidate:
    """The logits that `llama-results` saved, or a model for llama.cpp to run."""
    gguf = open_source(path)
    assert isinstance(gguf, Gguf)
    if gguf.stored.keys() == RESULTS_TENSORS:
        return Candidate(read_results(gguf, golden), GGML)
    wanted = {module for _, module in map(split_key, golden.about.order)}
    inputs = golden.about.inputs
    tensors = run_live(
        path, golden.about.task, inputs.passes(), wanted, golden.about.model.context, inputs.text_to_tokenize()
    )
    note = "llama.cpp ran on the CPU, with a float32 cache and no flash attention"
    return Candidate(tensors, GGML_FLOAT32_CACHE, note=note)
