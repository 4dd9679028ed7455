"""Making a golden file, and reading one. docs/goldens.md describes the format."""

import hashlib
import json
import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from refzoo.loaders.atomic import replacing_file
from refzoo.loaders.json_files import parse_json
from refzoo.loaders.memory import free_memory, human_size
from refzoo.loaders.safetensors_reader import open_safetensors
from refzoo.loaders.settings import Settings
from refzoo.loaders.sources import Source
from refzoo.loaders.stored import Stored
from refzoo.ops.errors import RefzooError, blame, require

from ..decoding import require_count
from ..hooks import Patterns, callable_modules, select
from ..loading import DType, as_model, parse_dtype
from ..model import Model
from ..records import read_document
from .arithmetic import ARITHMETICS, computing, ggml_product
from .measures import error_of
from .runs import RUNS, SAMPLES, Run, split_key

METADATA_KEY = "refzoo"  # the only one: safetensors writes several keys in a random order
FORMAT, FORMAT_VERSION = "refzoo-golden", 1
LARGE = 500 * 10**6


def golden(
    model: Model | Source,
    output: Source,
    *,
    prompt: Any = None,
    request: Mapping[str, Any] | Source | None = None,
    audio: Any = None,
    steps: int = 4,
    patterns: Patterns | None = None,
    dtype: DType = torch.float32,
    chat: bool = False,
    language: str = "en",
    punctuation: bool = True,
    dither: bool = True,
    **load_options: Any,
) -> Path:
    """Writes every module's output, or those that match `patterns`, for one prompt, request or clip."""
    path, dtype = Path(output).expanduser(), parse_dtype(dtype)
    require(dtype in (torch.float32, torch.float64), f"a golden is computed in float32 or float64, not {dtype}")
    require_count("steps", steps, least=0)
    loaded = reference_model(model, **load_options)
    inputs = {"prompt": prompt, "request": request, "audio": audio}
    kind, given = RUNS[loaded.task], [name for name, value in inputs.items() if value is not None]
    require(
        given == [kind.argument],
        f"{loaded.name} is a {loaded.task} model, so it takes --{kind.argument}, and no other input",
    )
    for used in (*(tensor.path for tensor in loaded.stored.values()), request, audio):
        same = isinstance(used, str | os.PathLike) and Path(used).resolve() == path.resolve()
        require(not same, f"{path}: the golden would overwrite one of its inputs")
    beside_weights = loaded.source and path.absolute().is_relative_to(loaded.source) and path.is_file()
    require(
        not beside_weights or path.suffix == ".safetensors", f"{path}: the golden would overwrite a file of the model"
    )
    if isinstance(request, str | os.PathLike):
        inputs["request"] = read_document(Path(request))
    options = {"steps": steps, "chat": chat, "language": language, "punctuation": punctuation, "dither": dither}
    run = kind.start(loaded, inputs[kind.argument], **options)

    with replacing_file(path) as file:
        tensors = _record(run, dtype, patterns)
        if (size := sum(tensor.nbytes for tensor in tensors.values())) > LARGE:
            warnings.warn(f"{path} will take {human_size(size)}; patterns (--only) select fewer tensors", stacklevel=2)
        about = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "task": loaded.task,
            "model": {"source": loaded.source, "architecture": loaded.config.model_type} | _hashes(loaded.stored),
            "dtype": str(dtype).removeprefix("torch."),
            "inputs": run.inputs,
            "order": list(tensors),
            "noise": _noise(run, tensors, dtype),
            "versions": {package: version(package) for package in ("refzoo", "torch", "gguf", "tokenizers")},
        }
        save_file(
            tensors | ({} if run.samples is None else {SAMPLES: run.samples}), file, {METADATA_KEY: json.dumps(about)}
        )
    return path


def reference_model(model: Model | Source, **load_options: Any) -> Any:
    loaded = as_model(model, **load_options)
    require(
        loaded.dtype.itemsize >= 4, f"{loaded.name} was loaded in {loaded.dtype}, which rounds it; load it in float32"
    )
    return loaded


def _record(run: Run, dtype: torch.dtype, patterns: Patterns | None) -> dict[str, Tensor]:
    wanted = set(select(callable_modules(run.root), patterns or "**"))
    tensors: dict[str, Tensor] = {}
    room = free_memory(torch.device("cpu")) // 2

    def keep(key: str, output: Tensor) -> None:
        nonlocal room
        require(output.isfinite().all(), f"the model's own {key} is not finite; check that module's weights")
        if split_key(key)[1] in wanted:
            room -= output.nbytes
            require(
                room > 0, "the tensors do not fit in memory; select fewer with patterns (--only), or shorten the input"
            )
            tensors[key] = output.to("cpu", memory_format=torch.contiguous_format, copy=True)

    with computing(run.root, dtype):
        run.trace(keep)
    require(tensors, "none of the selected modules gives a tensor")
    return tensors


def _noise(run: Run, tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, list[float | None]]:
    """How far each tensor moves, end to end, in each arithmetic. It sets the limits where the model cannot be had."""
    noise: dict[str, list[float | None]] = {}
    for name, arithmetic in ARITHMETICS.items():
        errors: dict[str, float] = {}

        def measure(key: str, output: Tensor, errors: dict[str, float] = errors) -> None:
            if key in tensors:
                errors[key] = error_of(key, output, tensors[key])

        other = torch.float64 if name == "float32" and dtype == torch.float32 else arithmetic.dtype
        product = ggml_product(run.model.stored) if arithmetic.ggml else None
        with computing(run.root, other, product, arithmetic.half_attention):
            run.trace(measure)
        noise[name] = [float(f"{errors[key]:.2g}") if math.isfinite(errors[key]) else None for key in tensors]
    return noise


def _hashes(stored: Mapping[str, Stored]) -> dict[str, Any]:
    """Of the weight files. For several, `sha256` is the hash of their hashes, joined in the order of their paths."""
    files = {}
    for path in sorted({tensor.path for tensor in stored.values()}):
        with blame(path), path.open("rb") as file:
            files[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    joined = "".join(files.values())
    return {"sha256": hashlib.sha256(joined.encode()).hexdigest() if len(files) > 1 else joined or None, "files": files}


@dataclass(frozen=True)
class Golden:
    path: Path
    about: dict[str, Any]
    stored: dict[str, Stored]

    @property
    def order(self) -> list[str]:
        return self.about["order"]

    @property
    def inputs(self) -> dict[str, Any]:
        return self.about["inputs"]

    def __getitem__(self, key: str) -> Tensor:
        return self.stored[key].read(torch.float64 if self.stored[key].kind == "F64" else torch.float32)

    def run(self, model: Any, **changes: Any) -> Run:
        return RUNS[self.about["task"]](model, self.inputs | changes, self[SAMPLES] if SAMPLES in self.stored else None)

    def open_model(self, model: Model | Source | None, **load_options: Any) -> Any:
        """`model`, or the recorded one, which may have moved to the golden's folder. It must reproduce the golden."""
        if model is None:
            source = self.about["model"]["source"]
            require(source, "the golden was made from a model in memory")
            beside = self.path.parent / Path(source).name
            model = beside if os.path.isabs(source) and not os.path.exists(source) and beside.exists() else source
        loaded = reference_model(model, **load_options)
        differs = f"{loaded.source or loaded.name} is not the model of {self.path}"
        require(
            loaded.config.model_type == self.about["model"]["architecture"], f"{differs}: it has another architecture"
        )
        limits = dict(zip(self.order, self.about["noise"]["float32"], strict=True))

        def check(key: str, output: Tensor) -> None:
            if key in limits:
                limit, expected = 1000 * (limits.pop(key) or 0) + 1e-12, self[key]
                require(
                    output.shape == expected.shape and error_of(key, output, expected) <= limit,
                    f"{differs}: {key} differs",
                )

        try:
            self.run(loaded).trace(check)
        except IndexError:
            raise RefzooError(f"{differs}: its vocabulary is smaller") from None
        require(not limits, f"{differs}: it has no {next(iter(limits), '')}")
        return loaded


def read_golden(source: Source) -> Golden:
    path = Path(source).expanduser()
    metadata, stored = open_safetensors(path)
    with blame(path):
        require(
            METADATA_KEY in metadata,
            "this is not a golden; give the file from `refzoo golden` first, then the candidate",
        )
        about = Settings(parse_json(Settings(metadata).get(METADATA_KEY, str)))
        about.expect({"format": FORMAT, "task": tuple(RUNS)})
        require(
            about.size("format_version") <= FORMAT_VERSION, "this golden was written by a newer refzoo; upgrade refzoo"
        )
        order = about.texts("order")
        require(all(key in stored for key in order), "a tensor that its metadata lists is missing")
        whole = all(len(about.section("noise").get(name, list)) == len(order) for name in ARITHMETICS)
        require(whole, "its metadata is damaged")
        inputs = (
            ("request", "questions")
            if about.raw("task") == "decision"
            else ("prompt_ids", "steps", "token_ids", "leads", "runners_up")
        )
        for section, keys in (("model", ("source", "architecture")), ("inputs", inputs)):
            for key in keys:
                about.section(section).raw(key)
    return Golden(path, about.values, stored)
