"""Opening a checkpoint: as a model, or as one of its parts."""

import os
from typing import Any

import torch
from torch import Tensor

from refzoo.loaders.memory import require_memory
from refzoo.loaders.progress import progress
from refzoo.loaders.registry import Task, architecture_of, read_checkpoint, read_tokenizer
from refzoo.loaders.sources import Source, open_source, resolve_source
from refzoo.loaders.tokenizer import Tokenizer
from refzoo.loaders.weights import Plan, dense_bytes, fill, plan
from refzoo.ops.errors import RefzooError, blame, require

from .decision import DecisionModel
from .extras import require_extra
from .fast.dense import speed_up_rows
from .fast.packed import pack, packed_bytes
from .language import LanguageModel
from .model import Model
from .speech import SpeechModel

WRAPPERS: dict[Task, type[Model]] = {wrapper.task: wrapper for wrapper in (LanguageModel, DecisionModel, SpeechModel)}
DTYPES = {
    **dict.fromkeys(("float32", "f32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "f16", "fp16"), torch.float16),
    **dict.fromkeys(("float64", "f64", "fp64"), torch.float64),
}
Device = torch.device | str
DType = torch.dtype | str


def load(
    source: Source,
    device: Device = "cpu",
    dtype: DType = torch.float32,
    packed: bool = False,
    *,
    tokenizer: Source | Tokenizer | None = None,
    encoder: bool = True,
    cuda_graph: bool = False,
    revision: str | None = None,
) -> Any:
    """Opens a GGUF, a folder or a hub id as a `LanguageModel`, a `DecisionModel` or a `SpeechModel`.

    With `packed`, quantised and 16-bit matrices stay as they are stored. `tokenizer` replaces the
    checkpoint's own. With `encoder=False`, a speech model is its decoder alone. `cuda_graph`
    decodes with a static cache and a CUDA graph. `revision` is a commit, a branch or a tag on the hub.
    """
    device, dtype = parse_device(device), parse_dtype(dtype)
    require(not (packed and cuda_graph), "cuda_graph needs dense weights; leave out packed")
    if packed and device.type == "cpu":
        require_extra("fast", "packed=True")
    container, where, commit = resolve_source(source, revision=revision)
    checkpoint = read_checkpoint(container)
    with blame(checkpoint.container):
        require(encoder or hasattr(checkpoint.config, "encoder"), "encoder=False is for speech models")
        if not isinstance(tokenizer, Tokenizer):
            tokenizer = read_tokenizer(checkpoint.container) if tokenizer is None else load_tokenizer(tokenizer)
        planned = plan(checkpoint) if encoder else plan(checkpoint, encoder=None)
    name, metadata = str(checkpoint.container), checkpoint.metadata
    del checkpoint, container  # a GGUF's header, with its vocabulary, takes tens of megabytes
    with blame(name):
        module = _materialise(planned, device, dtype, packed)
    model = WRAPPERS[architecture_of(module.config).task](module, tokenizer, metadata, where)
    model.stored, model.cuda_graph = planned.stored, cuda_graph
    model.revision = commit
    return model


def _materialise(planned: Plan, device: torch.device, dtype: torch.dtype, packed: bool) -> Any:
    module, stored = planned
    needs = {"packed=True or --packed": packed_bytes(module, stored, dtype, device)}
    needs["dtype bfloat16"] = dense_bytes(module, torch.bfloat16)
    require_memory(needs["packed=True or --packed"] if packed else dense_bytes(module, dtype), device, needs)
    if packed:
        pack(module, stored, dtype, device)
    fill(module, stored, dtype, device)
    speed_up_rows(module)
    return module


def as_model(model: Model | Source, **options: Any) -> Any:
    """`options` are for loading. A model that is already loaded must not contradict them."""
    known = ("device", "dtype", "packed", "tokenizer", "revision")
    require(
        options.keys() <= set(known),
        f"unknown option {', '.join(options.keys() - known)}; loading takes {', '.join(known)}",
    )
    if not isinstance(model, Model):
        return load(model, **options)
    same_device = parse_device(options.get("device", model.device)).type == model.device.type
    fits = (
        same_device and parse_dtype(options.get("dtype", model.dtype)) == model.dtype and not options.get("tokenizer")
    )
    require(fits, "the model is already loaded; give its device, dtype and tokenizer to refzoo.load")
    require(
        options.get("revision") in (None, model.revision),
        "the model is already loaded; give its revision to refzoo.load",
    )
    return model


def load_state_dict(
    source: Source,
    device: Device = "cpu",
    dtype: DType = torch.float32,
    names: str = "module",
    *,
    revision: str | None = None,
) -> dict[str, Tensor]:
    """The weights, dequantised, under the module's names and in its layout.

    With `names="file"` they are as the file has them, which works for any architecture.
    """
    device, dtype = parse_device(device), parse_dtype(dtype)
    container = open_source(source, revision=revision)
    require(names in ("module", "file"), f"names must be 'module' or 'file', not {names!r}")
    with blame(container):
        if names == "module":
            return dict(_materialise(plan(read_checkpoint(container)), device, dtype, packed=False).state_dict())
        stored, tensors = container.tensors(), {}
        for tensor in stored.values():
            tensor.check_readable()
        values = sum(tensor.numel for tensor in stored.values())
        require_memory(values * dtype.itemsize, device, {"dtype bfloat16": values * 2})
        with progress("Loading", "bytes", total=values * dtype.itemsize) as bar:
            for name, tensor in stored.items():
                tensors[name] = tensor.read(dtype, device)
                bar.update(tensors[name].nbytes)
        return tensors


def load_config(source: Source, *, revision: str | None = None) -> Any:
    """The config of `refzoo.models` that builds this checkpoint's module."""
    return read_checkpoint(open_source(source, headers_only=True, revision=revision)).config


def load_tokenizer(source: Source, *, revision: str | None = None) -> Tokenizer:
    path = os.fspath(source) if isinstance(source, os.PathLike) else source
    is_file = isinstance(path, str) and os.path.basename(path) == "tokenizer.json" and os.path.isfile(path)
    place = os.path.dirname(os.path.abspath(path)) if is_file else source
    return read_tokenizer(open_source(place, headers_only=True, revision=revision))


def parse_dtype(dtype: DType) -> torch.dtype:
    found = DTYPES.get(str(dtype).lower().removeprefix("torch."))
    if found is None:
        raise RefzooError(f"the dtype must be float32, bfloat16, float16 or float64, not {dtype}")
    return found


def parse_device(device: Device) -> torch.device:
    try:
        parsed = torch.device(device.lower() if isinstance(device, str) else device)
    except (RuntimeError, TypeError):
        raise RefzooError(f"the device must be cpu, cuda or cuda:N, not {device!r}") from None
    require(parsed.type in ("cpu", "cuda"), f"the device must be cpu, cuda or cuda:N, not {device!r}")
    if parsed.type == "cuda":
        count = torch.cuda.device_count()
        require(
            (parsed.index or 0) < count,
            f"the device {parsed} is not available: PyTorch sees {count} CUDA devices; use cpu",
        )
    return parsed
