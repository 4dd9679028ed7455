"""Making a golden file. docs/goldens.md describes the format."""

import hashlib
import inspect
import math
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor

from refzoo.arguments import require_count
from refzoo.data.records import read_document
from refzoo.display.terminal import inert_line
from refzoo.load_options import LoadOptions
from refzoo.loaders.containers.portable import portable_source
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.stored import file_digests
from refzoo.loaders.containers.user_paths import user_path
from refzoo.loaders.dtypes import dtype_name, parse_dtype
from refzoo.loaders.edits import EDITS_LISTED, changed_weights, edits
from refzoo.loaders.memory import OVERRIDE_ADVICE, free_memory
from refzoo.model import AnyModel
from refzoo.ops.errors import require
from refzoo.patterns import Patterns, callable_modules, flattened, select
from refzoo.speech.audio import Audio
from refzoo.text.language import Chat, Prompt

from .arithmetic import FLOAT32, FLOAT64, RECORDED, Arithmetic
from .arrays import ArrayLike, read_array
from .computing import computing
from .golden_metadata import GOLDEN_DTYPES
from .inputs import DEFAULT_STEPS
from .keys import is_choices, logits_key, split_key
from .measures import error_of, float16_share
from .precision import true_float32
from .products import ggml_product
from .runs import Run, plain_module
from .stored_golden import GOLDEN, Golden, read_golden, reference_model
from .tasks import RUNS

PACKAGES = ("refzoo", "torch", "gguf", "tokenizers")


def golden(
    model: AnyModel | Source,
    output: Source,
    *,
    prompt: Prompt | Chat | None = None,
    request: Mapping[str, Any] | Source | None = None,
    audio: Audio | None = None,
    query: str | None = None,
    document: str | None = None,
    steps: int = DEFAULT_STEPS,
    patterns: Patterns | None = None,
    chat: bool = False,
    language: str = "en",
    punctuation: bool = True,
    dither: bool = True,
    instruction: str | None = None,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    step_ids: Sequence[int] | None = None,
    encoder_states: ArrayLike | Source | None = None,
    **load_options: Unpack[LoadOptions],
) -> Path:
    """Writes every module's output, or those that match `patterns`, for one input.

    That is a `prompt` for a language model, an embedder or a classifier, a `query` and a `document` for a reranker,
    a `request` for a decision model, and `audio` for a speech model, or `encoder_states` for its decoder alone.
    The cached steps are fed the model's own greedy tokens, or `step_ids`. `dtype` is that of the computation.
    """
    path = user_path(output)
    GOLDEN.require_replaceable(path)
    dtype = parse_dtype(load_options.pop("dtype", torch.float32))
    require(dtype in GOLDEN_DTYPES, f"a golden is computed in float32 or float64, not {dtype}")
    given = {
        "prompt": prompt,
        "request": read_document(Path(request)) if isinstance(request, str | os.PathLike) else request,
        "audio": audio,
        "encoder_states": None if encoder_states is None else read_array(encoder_states, "encoder_states"),
        "query": query,
        "document": document,
        "chat": chat or None,
        "instruction": instruction,
        "prompt_name": prompt_name,
        "dimensions": dimensions,
        "step_ids": step_ids,
    }
    steps = require_count("steps", steps, least=0)
    settings = {"steps": steps, "language": language, "punctuation": bool(punctuation), "dither": bool(dither)}
    loaded = reference_model(model, **load_options)
    with true_float32():
        run = _start(loaded, {name: value for name, value in given.items() if value is not None}, settings)
    return _write(run, path, dtype, patterns, _describe(run.model, path, may_be_edited=loaded is model))


def _start(model: AnyModel, given: Mapping[str, object], settings: Mapping[str, object]) -> Run:
    """The task must take all that is `given`. The `settings` always have values, so it takes just those it has."""
    start = RUNS[model.task].start
    _, *parameters = inspect.signature(start).parameters.values()
    names = {parameter.name for parameter in parameters}
    needed = [one.name for one in parameters if one.default is one.empty and one.name not in settings]
    kind = f"{model.name} has the task {model.task}"
    require(set(needed) <= set(given), f"{kind}, so it takes --{' and --'.join(needed)}")
    for name in given:
        require(name in names, f"{kind}, so it takes no --{name.replace('_', '-')}")
    return start(model, **given, **{name: value for name, value in settings.items() if name in names})


def denser_golden(golden: Golden, model: AnyModel, keys: Collection[str], path: Path) -> Golden | None:
    """The same golden with those of the `keys` too that its model has, if there are any. It is written to `path`."""
    run = golden.run(model)
    further = {module for _, module in map(split_key, keys)} & run.keyed_modules().keys()
    if not further:
        return None
    patterns = [*further, *{module for _, module in map(split_key, golden.about.order)}]
    about, _ = GOLDEN.read(golden.path)
    return read_golden(_write(run, path, torch.float32, patterns, about.raw("model")))


def _write(run: Run, path: Path, dtype: torch.dtype, patterns: Patterns | None, described: dict[str, object]) -> Path:
    tensors = _record(run, dtype, patterns)
    pooled = run.pooled
    noise = {}
    capped_noise = {}
    for name, arithmetic in RECORDED.items():
        noise[name], capped_noise[name] = _noise(run, tensors, pooled, dtype, arithmetic)
    about = {
        "task": run.model.task,
        "model": described,
        "dtype": dtype_name(dtype),
        "device": ", ".join(sorted({str(device) for device in run.model.devices.values()})),
        "inputs": run.inputs.as_json(),
        "order": list(tensors),
        "noise": noise,
        "capped_noise": capped_noise,
        "float16_shares": [_two_digits(float16_share(values)) for values in tensors.values()],
        "versions": {package: version(package) for package in PACKAGES},
    }
    GOLDEN.write(path, tensors | run.inputs.tensors(), about)
    return path


def _wanted_paths(run: Run, patterns: Patterns | None) -> set[str]:
    """The routers are always among them, since no comparison can tell a near tie from a mistake without them."""
    keyed = run.keyed_modules()
    wanted: set[str] = set()
    for pattern in flattened([patterns or "**"]):
        matches = keyed.keys() & select(callable_modules(run.root), pattern)
        cause = f"the pattern {pattern!r} matches only single experts, which run on just the tokens that choose them"
        require(matches, f"{cause}; '*.mlp.experts' has the outputs of each token's experts")
        wanted |= matches
    choices = set(filter(is_choices, keyed))
    return wanted | choices | set(map(logits_key, choices))


def _record(run: Run, dtype: torch.dtype, patterns: Patterns | None) -> dict[str, Tensor]:
    wanted = _wanted_paths(run, patterns)
    tensors: dict[str, Tensor] = {}
    room = free_memory(torch.device("cpu")) // 2  # Writing the file takes a second copy.

    def keep(key: str, output: Tensor) -> None:
        nonlocal room
        require(output.isfinite().all(), f"the model's own {key} is not finite; check that module's weights")
        _, path = split_key(key)
        if path in wanted:
            room -= output.nbytes
            advice = "select fewer with patterns (--only), or shorten the input"
            require(room > 0, f"the tensors do not fit in memory; {advice}; {OVERRIDE_ADVICE}")
            stored = torch.int32 if is_choices(key) else output.dtype
            tensors[key] = output.to("cpu", stored, memory_format=torch.contiguous_format, copy=True)

    with computing(run.root, FLOAT64 if dtype == torch.float64 else FLOAT32):
        run.trace(keep, wanted)
    require(tensors, "none of the selected modules gives a tensor")
    return tensors


def _noise(
    run: Run, tensors: dict[str, Tensor], pooled: Tensor | None, recorded: torch.dtype, arithmetic: Arithmetic
) -> tuple[list[float | None], list[float | None]]:
    """How far each tensor moves, end to end, in an arithmetic: plain and capped, and None where it overflows."""
    plain = dict.fromkeys(tensors, 0.0)
    capped = dict.fromkeys(tensors, 0.0)

    def measure(key: str, output: Tensor) -> Tensor | None:
        if is_choices(key):
            return tensors[key].to(output)  # A flip is no rounding, so each token keeps its experts.
        if key in tensors:
            plain[key] = error_of(key, output, tensors[key], capped=False)
            capped[key] = error_of(key, output, tensors[key])
        return None

    # A float32 golden would not differ from itself, so its own rounding is measured against float64.
    is_recorded_one = arithmetic is FLOAT32 and recorded == torch.float32
    product = ggml_product(run.model.origin.stored) if arithmetic.ggml else None
    with computing(run.root, FLOAT64 if is_recorded_one else arithmetic, product):
        run.trace(measure, tensors)
    expected = run.expected_noise(pooled, arithmetic.dtype, given=())

    def listed(errors: dict[str, float]) -> list[float | None]:
        return [_two_digits(max(error, expected.get(key, 0.0))) for key, error in errors.items()]

    return listed(plain), listed(capped)


def _two_digits(figure: float) -> float | None:
    return float(f"{figure:.2g}") if math.isfinite(figure) else None


def _describe(model: AnyModel, golden: Path, may_be_edited: bool) -> dict[str, object]:
    """The files get no hashes if they or the model have changed since loading, since they are then not what ran."""
    adapter_tensors = model.origin.adapter.tensors if model.origin.adapter else []
    digests = file_digests([*model.origin.stored.values(), *adapter_tensors])
    changes = [f"{path.name} changed" for path, digest in digests.items() if digest is None]
    if may_be_edited and model.origin.stored and not changes:
        module = plain_module(model)
        changes = edits(module) + changed_weights(module, model.origin.stored)
    if changes:
        digests = dict.fromkeys(digests)
        cause = f"{model.name} was edited in memory or on disk, so the golden records no hash of its files"
        listed = f"The edits ({len(changes)}): {'; '.join(changes[:EDITS_LISTED])}"
        warnings.warn(inert_line(f"{cause}; to replay it, give compare this very model. {listed}"), stacklevel=3)
    hashes = [digest for digest in digests.values() if digest]
    # Several files have the hash of their hashes, joined in the order of their paths.
    joint = hashlib.sha256("".join(hashes).encode()).hexdigest() if len(hashes) > 1 else next(iter(hashes), None)
    described: dict[str, object] = {
        "source": portable_source(model.source, golden),
        "architecture": model.config.model_type,
        "sha256": joint,
        "files": {_file_name(path, digests): digest for path, digest in digests.items()},
    }
    if model.revision:
        described["revision"] = model.revision
    if context := model.context:
        described["context"] = context
    if model.base:
        described["base"] = {"source": portable_source(model.base.source, golden), "revision": model.base.revision}
    return described


def _file_name(path: Path, paths: Collection[Path]) -> str:
    """An adapter and its base may have files of one name, and only then is a number added."""
    namesakes = [other for other in paths if other.name == path.name]
    return f"{namesakes.index(path) + 1}/{path.name}" if len(namesakes) > 1 else path.name
