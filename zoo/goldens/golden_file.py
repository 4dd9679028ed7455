"""Making a golden file. docs/goldens.md describes the format."""

import hashlib
import math
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, Unpack

import torch
from torch import Tensor

from refzoo.loaders.checkpoint import BaseName
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.stored import file_digests
from refzoo.loaders.containers.user_paths import user_path
from refzoo.loaders.dtypes import DType, dtype_name, parse_dtype
from refzoo.loaders.edits import EDITS_LISTED, changed_weights, edits
from refzoo.loaders.memory import OVERRIDE_ADVICE, free_memory, human_size
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.ops.errors import require

from ..arguments import require_count
from ..devices import Devices
from ..hooks import Patterns, callable_modules, flattened, select
from ..loading import chosen_context
from ..model import AnyModel
from ..records import read_document
from ..speech.audio import Audio
from ..terminal import inert_line
from ..text.language import Chat, Prompt
from .arithmetic import FLOAT32, FLOAT64, RECORDED, Arithmetic
from .arrays import ArrayLike, read_array
from .computing import computing
from .ggml_products import ggml_product
from .golden_metadata import GOLDEN_DTYPES
from .inputs import DEFAULT_STEPS, Given
from .measures import error_of, float16_share
from .precision import true_float32
from .routing import is_choices, logits_key
from .runs import Run, plain_module, split_key
from .stored_golden import GOLDEN, Golden, read_golden, reference_model
from .tasks import RUNS

LARGE = 500 * 10**6  # bytes
PACKAGES = ("refzoo", "torch", "gguf", "tokenizers")


class GoldenLoadOptions(TypedDict, total=False):
    """The `LoadOptions` without `dtype`, which `golden` takes for the dtype that it computes in."""

    device: Devices
    gpu_layers: int | None
    packed: bool
    fused: bool | None
    tokenizer: Source | Tokenizer | None
    revision: str | None
    base: Source | BaseName | None
    context: int | None
    task: str | None


class _Noise(NamedTuple):
    """An error for each of a golden's tensors, by either measure. It is None where the arithmetic overflows."""

    plain: list[float | None]
    capped: list[float | None]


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
    dtype: DType = torch.float32,
    chat: bool = False,
    language: str = "en",
    punctuation: bool = True,
    dither: bool = True,
    instruction: str | None = None,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    step_ids: Sequence[int] | None = None,
    encoder_states: ArrayLike | Source | None = None,
    encoder: bool = True,
    **load_options: Unpack[GoldenLoadOptions],
) -> Path:
    """Writes every module's output, or those that match `patterns`, for one input.

    That is a `prompt` for a language model, an embedder or a classifier, a `query` and a `document` for a reranker,
    a `request` for a decision model, and `audio` for a speech model, or `encoder_states` for its decoder alone.
    The cached steps are fed the model's own greedy tokens, or `step_ids`.
    """
    path = user_path(output)
    GOLDEN.require_replaceable(path)
    dtype = parse_dtype(dtype)
    require(dtype in GOLDEN_DTYPES, f"a golden is computed in float32 or float64, not {dtype}")
    steps = require_count("steps", steps, least=0)
    if isinstance(request, str | os.PathLike):
        request = read_document(Path(request))

    given = Given(
        prompt=prompt,
        request=request,
        audio=audio,
        steps=steps,
        chat=chat,
        language=language,
        punctuation=bool(punctuation),
        dither=bool(dither),
        query=query,
        document=document,
        instruction=instruction,
        prompt_name=prompt_name,
        dimensions=dimensions,
        step_ids=step_ids,
        encoder_states=None if encoder_states is None else read_array(encoder_states, "encoder_states"),
    )
    opened = reference_model(model, encoder, **load_options)
    loaded = RUNS[opened.task].model_for(opened, given)
    run_class = RUNS[loaded.task]
    run_class.check_given(loaded, given)
    with true_float32():
        run = run_class.start(loaded, given)
    return _write(run, path, dtype, patterns, may_be_edited=opened is model)


def denser_golden(golden: Golden, model: AnyModel, keys: Collection[str], path: Path) -> Golden | None:
    """The same golden with those of the `keys` too that its model has, if there are any. It is written to `path`."""
    run = golden.run(model)
    further = {module for _, module in map(split_key, keys)} & run.keyed_modules().keys()
    if not further:
        return None
    patterns = [*further, *{module for _, module in map(split_key, golden.about.order)}]
    return read_golden(_write(run, path, torch.float32, patterns, may_be_edited=False))


def _write(run: Run, path: Path, dtype: torch.dtype, patterns: Patterns | None, may_be_edited: bool) -> Path:
    tensors = _record(run, dtype, patterns)
    size = sum(tensor.nbytes for tensor in tensors.values())
    if size > LARGE:
        warnings.warn(f"{path} will take {human_size(size)}; patterns (--only) select fewer tensors", stacklevel=3)
    pooled = run.pooled
    noise = {name: _noise(run, tensors, pooled, dtype, arithmetic) for name, arithmetic in RECORDED.items()}
    about = {
        "task": run.model.task,
        "model": _describe(run.model, may_be_edited),
        "dtype": dtype_name(dtype),
        "device": ", ".join(sorted({str(device) for device in run.model.devices.values()})),
        "inputs": run.inputs.as_json(),
        "order": list(tensors),
        "noise": {name: errors.plain for name, errors in noise.items()},
        "capped_noise": {name: errors.capped for name, errors in noise.items()},
        "float16_shares": [_two_digits(float16_share(values)) for values in tensors.values()],
        "versions": {package: version(package) for package in PACKAGES},
    }
    replace(GOLDEN, version=_version(run, tensors)).write(path, tensors | run.inputs.tensors(), about)
    return path


def _version(run: Run, keys: Collection[str]) -> int:
    """The lowest that holds this golden, so that older readers open what they can."""
    decoding = run.inputs.decoding
    if run.inputs.lacks_encoder or (decoding and decoding.step_ids):
        return 3
    return 2 if any(map(is_choices, keys)) else 1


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
) -> _Noise:
    """How far each tensor moves, end to end, in an arithmetic. It sets the limits where the model cannot be had."""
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
    product = ggml_product(run.model.stored) if arithmetic.ggml else None
    with computing(run.root, FLOAT64 if is_recorded_one else arithmetic, product):
        run.trace(measure, tensors)
    expected = run.expected_noise(pooled, arithmetic.dtype, given=())

    def listed(errors: dict[str, float]) -> list[float | None]:
        return [_two_digits(max(error, expected.get(key, 0.0))) for key, error in errors.items()]

    return _Noise(listed(plain), listed(capped))


def _two_digits(figure: float) -> float | None:
    return float(f"{figure:.2g}") if math.isfinite(figure) else None


def _describe(model: AnyModel, may_be_edited: bool) -> dict[str, object]:
    """A weight file gets no hash if it or the model has changed since loading, since it is then not what ran."""
    adapter_tensors = model.adapter.tensors if model.adapter else []
    digests = file_digests([*model.stored.values(), *adapter_tensors])
    changed = [path.name for path, digest in digests.items() if digest is None]
    edited = _edits_since_loading(model) if may_be_edited and not changed else []
    if changed:
        names = inert_line(", ".join(changed))
        warnings.warn(f"{names} changed after the model was loaded, so the golden records no hash of it", stacklevel=4)
    if edited:
        digests = dict.fromkeys(digests)
        cause = f"{model.name} was edited in memory, so the golden records no hash of its files"
        listed = f"The edits ({len(edited)}): {'; '.join(edited[:EDITS_LISTED])}"
        warnings.warn(inert_line(f"{cause}; to replay it, give compare this very model. {listed}"), stacklevel=4)
    described: dict[str, object] = {
        "source": model.source,
        "architecture": model.config.model_type,
        "sha256": None if changed else _joint_digest([digest for digest in digests.values() if digest]),
        "files": {_file_name(path, digests): digest for path, digest in digests.items()},
    }
    if model.revision:
        described["revision"] = model.revision
    if context := chosen_context(model.config):
        described["context"] = context
    if model.base:
        described["base"] = model.base._asdict()
    return described


def _file_name(path: Path, paths: Collection[Path]) -> str:
    """An adapter and its base may have files of one name, and only then is the whole path given."""
    is_shared = sum(other.name == path.name for other in paths) > 1
    return str(path) if is_shared else path.name


def _edits_since_loading(model: AnyModel) -> list[str]:
    if not model.stored:
        return []  # The model was made in memory.
    module = plain_module(model)
    return edits(module) + changed_weights(module, model.stored)


def _joint_digest(digests: list[str]) -> str | None:
    """That of the one file. For several, it is the hash of their hashes, joined in the order of their paths."""
    if len(digests) > 1:
        return hashlib.sha256("".join(digests).encode()).hexdigest()
    return digests[0] if digests else None
