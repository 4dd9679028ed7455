"""Opening a checkpoint: as a model, or as one of its parts."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Unpack, get_args

import torch
from torch import Tensor

from refzoo.loaders.checkpoint import BaseName, Checkpoint
from refzoo.loaders.containers.sources import Gguf, Source, open_source, resolve_source
from refzoo.loaders.containers.stored import require_readable
from refzoo.loaders.device_map import CPU, Device, DeviceMap, Devices
from refzoo.loaders.dtypes import DType, parse_dtype
from refzoo.loaders.extras import require_extra
from refzoo.loaders.memory import require_memory
from refzoo.loaders.opening import open_tokenizer, read_checkpoint, read_tokenizer
from refzoo.loaders.origin import IN_MEMORY, Origin
from refzoo.loaders.other_keys import read_other_keys
from refzoo.loaders.progress import progress
from refzoo.loaders.registry import Task, architecture_of
from refzoo.loaders.saving import CONTEXT
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.loaders.weights import Plan, dense_sizes, fill, plan
from refzoo.models import DecoderConfig, HeadConfig, ModelConfig, ModelModule
from refzoo.ops.errors import RefzooError, blame, require

from .arguments import require_count
from .decision.answering import DecisionModel
from .devices import is_one_device, parse_device, parse_spread
from .fast.cpu.dense import speed_up_rows
from .fast.grouped_experts import group_experts
from .fast.packed import pack, packed_sizes
from .load_options import FLAGS, KeywordOptions, LoadOptions
from .model import AnyModel, Model, can_fuse
from .pooled.classifying import ClassifierModel
from .pooled.embedding import EmbeddingModel
from .pooled.reranking import RerankModel
from .speech.transcribing import SpeechModel
from .text.language import LanguageModel

LoadedModel = LanguageModel | DecisionModel | EmbeddingModel | RerankModel | ClassifierModel | SpeechModel
WRAPPERS: dict[Task, type[LoadedModel]] = {wrapper.task: wrapper for wrapper in get_args(LoadedModel)}


def load(
    source: Source,
    device: Devices = "cpu",
    dtype: DType = torch.float32,
    packed: bool = False,
    *,
    task: str | None = None,
    **options: Unpack[KeywordOptions],
) -> LoadedModel:
    """Opens a GGUF, a folder or a hub id in the wrapper of its task, such as a `LanguageModel`."""
    return load_with(_materialise, source, device, dtype, packed, task=task, **options)


def load_with(
    materialise: Callable[[Plan, DeviceMap, torch.dtype, bool], ModelModule],
    source: Source,
    device: Devices = "cpu",
    dtype: DType = torch.float32,
    packed: bool = False,
    *,
    task: str | None = None,
    **options: Unpack[KeywordOptions],
) -> LoadedModel:
    """As `load`, with the caller's way of reading the weights."""
    _require_known(options)
    spread = parse_spread(device, options.get("gpu_layers"))
    dtype = parse_dtype(dtype)
    fused = options.get("fused")
    cuda_graph = options.get("cuda_graph", False)
    compiles = options.get("compile", False)
    require(not (fused and cuda_graph), "fused and cuda_graph are two ways to decode; choose one")
    require(not (fused and compiles), "fused and compile are two ways to decode; choose one")
    require(not (packed and compiles), "packed weights cannot be compiled; leave out packed or compile")
    if packed and CPU in spread.devices:
        require_extra("fast", "packed=True")
    if fused:
        require(can_fuse(spread.devices, dtype), "fused=True needs float32 on the CPU")
        require_extra("fast", "fused=True")

    container, where, commit = resolve_source(source, revision=options.get("revision"))
    checkpoint = _with_context(read_checkpoint(container, options.get("base"), task=task), options.get("context"))
    name = str(container)
    wrapper = WRAPPERS[architecture_of(checkpoint.config).task]
    if (fused or cuda_graph or compiles) and not wrapper.decodes:
        warnings.warn(f"{name} takes no decode step, so compile, fused and cuda_graph change nothing", stacklevel=3)
    with blame(name):
        tokenizer = _tokenizer(checkpoint, options.get("tokenizer"))
        planned = plan(checkpoint, narrow=None if options.get("encoder", True) else wrapper._without_encoder)
        metadata = checkpoint.metadata
        adapter = checkpoint.adapter
        below = checkpoint.base or checkpoint
        base = below.origin
        other_keys = read_other_keys(below.container, planned.module.config, whole=not planned.skipped)
        kind = below.container.kind if isinstance(below.container, Gguf) else None
        del checkpoint, container, below  # A GGUF's header, with its vocabulary, takes tens of megabytes.
        sizes = partial(packed_sizes, planned, dtype) if packed else lambda _: dense_sizes(planned.module, dtype)
        devices = spread.device_map(planned.module, sizes)
        module = materialise(planned, devices, dtype, packed)
    if wrapper.decodes:
        speed_up_rows(module)
        if cuda_graph or compiles:
            group_experts(module)  # The weights move into their stacks before anything else refers to them.

    origin = Origin(where, commit, planned.merged(), other_keys, adapter, base, kind)
    model = wrap(module, tokenizer, metadata, origin)
    model.cuda_graph = cuda_graph
    model.compile = compiles
    if fused is None:
        fused = packed and not cuda_graph and can_fuse(model.devices.values(), dtype)
    model.fused = fused
    return model


load.__doc__ = "\n    ".join([f"{load.__doc__}\n", *(f"{name}: {flag.help}" for name, flag in FLAGS.items())])


def _require_known(options: Mapping[str, object]) -> None:
    unknown = [name for name in options if name not in FLAGS]
    require(not unknown, f"unknown option {', '.join(unknown)}; loading takes {', '.join(FLAGS)}")


def _with_context(checkpoint: Checkpoint, context: int | None) -> Checkpoint:
    if context is None:
        context = checkpoint.metadata.get(CONTEXT)
    if context is None:
        return checkpoint
    config = checkpoint.config
    with blame(checkpoint.container):
        if not isinstance(config, DecoderConfig | HeadConfig):
            raise RefzooError("context is for models that read text; leave it out")
        return replace(checkpoint, config=config.with_context(require_count("context", context)))


def _tokenizer(checkpoint: Checkpoint, given: Source | Tokenizer | None) -> Tokenizer:
    if given is not None:
        return given if isinstance(given, Tokenizer) else load_tokenizer(given)
    tokenizer = read_tokenizer(checkpoint.container, checkpoint.base)
    if checkpoint.fix_tokenizer:
        checkpoint.fix_tokenizer(tokenizer)
    return tokenizer


def wrap(
    module: ModelModule, tokenizer: Tokenizer, metadata: dict[str, Any], origin: Origin = IN_MEMORY
) -> LoadedModel:
    """The module in the wrapper of its task."""
    wrapper: Callable[..., LoadedModel] = WRAPPERS[architecture_of(module.config).task]
    return wrapper(module, tokenizer, metadata, origin)


def _materialise(planned: Plan, devices: DeviceMap, dtype: torch.dtype, packed: bool) -> ModelModule:
    as_packed = devices.totals(packed_sizes(planned, dtype, devices))
    as_bfloat16 = devices.totals(dense_sizes(planned.module, torch.bfloat16))
    by_device = as_packed if packed else devices.totals(dense_sizes(planned.module, dtype))
    for device, needed in by_device.items():
        smaller = {"packed=True or --packed": as_packed[device], "dtype bfloat16": as_bfloat16[device]}
        require_memory(needed, device, smaller)
    if packed:
        pack(planned, dtype, devices)
    fill(planned.module, planned.merged(), dtype, devices)
    return planned.module


def as_model(model: AnyModel | Source, **options: Unpack[LoadOptions]) -> AnyModel:
    """`options` are for loading. A model that is already loaded must not contradict them."""
    _require_known(options)
    if not isinstance(model, Model):
        return load(model, **options)
    for name, value in options.items():
        is_met = value is None or _agrees(model, name, value)
        require(is_met, f"the model is already loaded; give {name} to refzoo.load")
    return model


def _agrees(model: AnyModel, option: str, value: Any) -> bool:
    match option:
        case "device" if is_one_device(value):
            asked = parse_device(value)
            return all(own.type == asked.type and asked.index in (None, own.index) for own in model.devices.values())
        case "device":
            return bool(value == model.devices)
        case "dtype":
            return parse_dtype(value) == model.dtype
        case "packed":
            return model.packed or not value
        case "encoder":
            return bool(value or getattr(model.config, "encoder", True) is None)
    return bool(value == getattr(model, option, None))


def load_state_dict(
    source: Source,
    device: Device = "cpu",
    dtype: DType = torch.float32,
    names: str = "module",
    *,
    revision: str | None = None,
    base: Source | None = None,
    task: str | None = None,
) -> dict[str, Tensor]:
    """The weights, dequantised, under the module's names and in its layout.

    With `names="file"` they are as the file has them, which works for any architecture.
    """
    device = parse_device(device)
    dtype = parse_dtype(dtype)
    container = open_source(source, revision=revision)
    require(names in ("module", "file"), f"names must be 'module' or 'file', not {names!r}")
    with blame(container):
        if names == "module":
            planned = plan(read_checkpoint(container, base, task=task))
            return dict(_materialise(planned, DeviceMap.all_on(device), dtype, packed=False).state_dict())
        require(task is None and base is None, "names='file' gives the file's own tensors; leave out task and base")
        stored = container.tensors()
        require_readable(stored.values())
        values = sum(tensor.numel for tensor in stored.values())
        require_memory(values * dtype.itemsize, device, {"dtype bfloat16": values * 2})
        return {name: stored[name].read(dtype, device) for name in progress("Loading", "tensors", stored)}


def load_config(
    source: Source,
    *,
    revision: str | None = None,
    base: Source | BaseName | None = None,
    context: int | None = None,
    task: str | None = None,
) -> ModelConfig:
    """The config of the module that `load` would give. No weights are read."""
    container = open_source(source, headers_only=True, revision=revision)
    return _with_context(read_checkpoint(container, base, headers_only=True, task=task), context).config


def load_tokenizer(source: Source, *, revision: str | None = None, base: Source | None = None) -> Tokenizer:
    path = os.fspath(source) if isinstance(source, os.PathLike) else source
    is_file = isinstance(path, str) and os.path.basename(path) == "tokenizer.json" and os.path.isfile(path)
    place = os.path.dirname(os.path.abspath(path)) if is_file else source
    return open_tokenizer(open_source(place, headers_only=True, revision=revision), base)
