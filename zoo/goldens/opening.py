"""Chooses the reader for what a port wrote."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from refzoo.loaders.containers.json_files import read_json
from refzoo.loaders.containers.magic import container_kind
from refzoo.loaders.containers.safetensors_reader import open_safetensors
from refzoo.loaders.containers.sources import Gguf, Source, open_source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.ops.blocks import PLAIN_TYPES
from refzoo.ops.errors import RefzooError, blame, require

from .candidates.reading import RAW, Candidate, array_files, from_value, read_arrays
from .record.arithmetic import GGML, GGML_FLOAT32_CACHE
from .record.keys import split_key
from .record.stored_golden import Golden
from .runtimes.llama_live import run_live
from .runtimes.llama_logits import RESULTS_TENSORS, read_last_logits, read_results
from .runtimes.transcribe_cpp import HARMLESS, as_transcribe_cpp, read_dump

ACCEPTED = (
    "a safetensors, .npz or GGUF file, a folder of .npy or .bin, a server's reply as .json, "
    "a transcribe.cpp dump, or llama.cpp's saved logits"
)
GivenCandidate = Source | Mapping[str, object] | Sequence[object]


def read_candidate(source: GivenCandidate, golden: Golden) -> Candidate:
    if isinstance(source, Mapping | list | tuple):
        return from_value(source, golden)
    if not isinstance(source, str | os.PathLike):
        raise RefzooError(f"a candidate is a dict of tensors, or {ACCEPTED}")
    path = user_path(source)
    with blame(path):
        require(path.exists(), f"no such file or folder; a candidate is {ACCEPTED}")
        return _from_folder(path, golden) if path.is_dir() else _from_file(path, golden)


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
        return from_value(read_json(path), golden)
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
