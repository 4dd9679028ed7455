"""A port's tensors, from whatever it wrote, under the golden's names."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from refzoo.loaders.containers.magic import container_kind
from refzoo.loaders.containers.safetensors_reader import open_safetensors
from refzoo.loaders.containers.sources import Gguf, Source, open_source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.ops.blocks import PLAIN_TYPES
from refzoo.ops.errors import RefzooError, blame, require

from .arithmetic import GGML, GGML_FLOAT32_CACHE, Arithmetic
from .inputs import PassNames
from .llama_live import run_live
from .llama_logits import RESULTS_TENSORS, read_last_logits, read_results
from .numpy_files import read_numpy, require_real
from .runs import Run, split_key
from .stored_golden import Golden
from .transcribe_cpp import HARMLESS, as_transcribe_cpp, read_dump

ACCEPTED = "a safetensors, .npz or GGUF file, a folder of .npy, a transcribe.cpp dump, or llama.cpp's saved logits"


@dataclass(frozen=True)
class Candidate:
    tensors: dict[str, Tensor]
    arithmetic: Arithmetic | None = None  # where the backend is known
    differences: Callable[[Run], AbstractContextManager[object]] = nullcontext  # makes the reference differ as it does
    note: str = ""


def read_candidate(source: Source | Mapping[str, object], golden: Golden) -> Candidate:
    if isinstance(source, Mapping):
        return Candidate(_from_mapping(source, golden.about.run_class.pass_names))
    require(isinstance(source, str | os.PathLike), f"a candidate is a dict of tensors, or {ACCEPTED}")
    path = user_path(source)
    with blame(path):
        require(path.exists(), f"no such file or folder; a candidate is {ACCEPTED}")
        return _from_folder(path, golden) if path.is_dir() else _from_file(path, golden)


def _from_mapping(tensors: Mapping[str, object], pass_names: PassNames) -> dict[str, Tensor]:
    """Tensors or arrays; or lists of them, one for each call, as `refzoo.capture` gives."""
    found = {}
    for key, given in tensors.items():
        with blame(repr(key)):
            if isinstance(given, list) and all(map(_is_call, given)):
                for number, call in enumerate(given):
                    found[f"{pass_names.prefix(number)}{key}"] = _as_tensor(_first_output(call))
            else:
                found[str(key)] = _as_tensor(given)
    return found


def _is_call(item: object) -> bool:
    """Whether an item of a list is what a module gave, and not a row of numbers."""
    return isinstance(item, Tensor | np.ndarray | tuple | Mapping)


def _first_output(call: object) -> object:
    outputs = tuple(call.values()) if isinstance(call, Mapping) else call
    if not isinstance(outputs, tuple):
        return outputs
    require(outputs, "a call has no output")
    return outputs[0]


def _as_tensor(given: object) -> Tensor:
    if isinstance(given, Tensor):
        return given.detach().cpu()
    try:
        values = np.asarray(given)
    except ValueError:
        raise RefzooError("its rows differ in length") from None
    require_real(values.dtype)
    return torch.from_numpy(values.astype(values.dtype.newbyteorder("=")))


def _from_numpy(paths: list[Path], golden: Golden) -> Candidate:
    golden_values = sum(tensor.numel for tensor in golden.stored.values())
    tensors = {}
    for path in paths:
        for key, array in read_numpy(path, golden_values).items():
            tensors[key] = _as_tensor(array)
    return Candidate(tensors)


def _from_folder(root: Path, golden: Golden) -> Candidate:
    if any(root.glob("*.f32")):
        return Candidate(read_dump(root), GGML, as_transcribe_cpp, HARMLESS)
    if any(root.glob("*.npy")):
        return _from_numpy(sorted(root.glob("*.npy")), golden)
    logits_files = [path for path in root.glob("llamacpp-*.bin") if not path.stem.endswith("-tokens")]
    require(logits_files, f"a candidate is {ACCEPTED}")
    require(len(logits_files) == 1, "it has several models' logits; name one .bin file")
    return _from_file(logits_files[0], golden)


def _from_file(path: Path, golden: Golden) -> Candidate:
    if path.suffix.lower() in (".npz", ".npy"):
        return _from_numpy([path], golden)
    if path.suffix.lower() == ".bin":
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
