"""A port's tensors, from whatever it wrote, under the golden's names."""

import os
import zipfile
import zlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from refzoo.loaders.magic import container_kind
from refzoo.loaders.safetensors_reader import open_safetensors
from refzoo.loaders.sources import Gguf, Source, open_source
from refzoo.ops.blocks import PLAIN_TYPES
from refzoo.ops.errors import RefzooError, blame, require

from .arithmetic import ARITHMETICS, GGML_FLOAT32_CACHE, Arithmetic
from .golden_file import Golden
from .llama_live import run_live
from .llama_logits import read_last_logits, read_results
from .runs import Run, split_key
from .transcribe_cpp import HARMLESS, as_transcribe_cpp, read_dump

ACCEPTED = "a safetensors, .npz or GGUF file, a folder of .npy, a transcribe.cpp dump, or llama.cpp's saved logits"


@dataclass(frozen=True)
class Candidate:
    tensors: dict[str, Tensor]
    arithmetic: Arithmetic | None = None  # where the backend is known
    differences: Callable[[Run], AbstractContextManager[Any]] = nullcontext  # makes the reference differ as it does
    note: str = ""


def read_candidate(source: Source | Mapping[str, Any], golden: Golden) -> Candidate:
    if isinstance(source, Mapping):
        return Candidate(_from_mapping(source, "question" if golden.about["task"] == "decision" else "step"))
    require(isinstance(source, str | os.PathLike), f"a candidate is a dict of tensors, or {ACCEPTED}")
    path = Path(source).expanduser()
    with blame(path):
        require(path.exists(), f"no such file or folder; a candidate is {ACCEPTED}")
        return _from_folder(path, golden) if path.is_dir() else _from_file(path, golden)


def _from_mapping(tensors: Mapping[str, Any], later: str) -> dict[str, Tensor]:
    """Tensors or arrays; or lists of them, one for each call, as `refzoo.capture` gives."""
    found = {}
    for key, given in tensors.items():
        is_calls = isinstance(given, list) and all(
            isinstance(call, Tensor | np.ndarray | tuple | Mapping) for call in given
        )
        for call, values in enumerate(given if is_calls else [given]):
            if is_calls and isinstance(values, tuple | Mapping):  # a module's several outputs
                values = next(iter(values.values() if isinstance(values, Mapping) else values))
            prefix = f"{later}.{call - (later == 'step')}." if call else ""
            with blame(key):
                found[f"{prefix}{key}"] = values.detach().cpu() if isinstance(values, Tensor) else _from_array(values)
    return found


def _from_array(given: Any) -> Tensor:
    try:
        values = np.asarray(given)
    except ValueError:
        raise RefzooError("its rows differ in length") from None
    require(
        values.dtype.kind in "fiub" and values.itemsize <= 8,
        f"an array of {values.dtype} is not supported; save it as float32",
    )
    return torch.from_numpy(values.astype(values.dtype.newbyteorder("=")))


def _load_numpy(path: Path) -> dict[str, Tensor]:
    try:
        loaded = np.load(path, allow_pickle=False)
        arrays = {path.stem: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        return {key: _from_array(values) for key, values in arrays.items()}
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise RefzooError(f"{path}: not a NumPy file that can be read without unpickling ({error})") from None


def _from_folder(root: Path, golden: Golden) -> Candidate:
    if any(root.glob("*.f32")):
        return Candidate(read_dump(root), ARITHMETICS["ggml"], as_transcribe_cpp, HARMLESS)
    if arrays := sorted(root.glob("*.npy")):
        return Candidate({key: values for path in arrays for key, values in _load_numpy(path).items()})
    saved = [path for path in root.glob("llamacpp-*.bin") if not path.stem.endswith("-tokens")]
    require(
        len(saved) == 1, "it has several models' logits; name one .bin file" if saved else f"a candidate is {ACCEPTED}"
    )
    return _from_file(saved[0], golden)


def _from_file(path: Path, golden: Golden) -> Candidate:
    if path.suffix.lower() in (".npz", ".npy"):
        return Candidate(_load_numpy(path))
    if path.suffix.lower() == ".bin":
        return Candidate(read_last_logits(path, golden), ARITHMETICS["ggml"])
    with path.open("rb") as file:
        kind = container_kind(file)
    if kind == "safetensors":
        stored = open_safetensors(path)[1]
        return Candidate(
            {key: tensor.read(PLAIN_TYPES.get(tensor.kind, torch.float32)) for key, tensor in stored.items()}
        )
    gguf = open_source(path)
    assert isinstance(gguf, Gguf)
    if gguf.stored.keys() == {"tokens", "logits"}:
        return Candidate(read_results(gguf, golden), ARITHMETICS["ggml"])
    tensors = run_live(path, golden.about["task"], golden.inputs, {split_key(key)[1] for key in golden.order})
    return Candidate(
        tensors, GGML_FLOAT32_CACHE, note="llama.cpp ran on the CPU, with a float32 cache and no flash attention"
    )
