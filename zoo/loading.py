"""Opening a checkpoint: as a model, or as one of its parts."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor

from refzoo.loaders.checkpoint import BaseName, Checkpoint
from refzoo.loaders.containers.sources import Source, open_source, resolve_source
from refzoo.loaders.containers.stored import require_readable
from refzoo.loaders.device_map import CPU, DeviceMap
from refzoo.loaders.dtypes import DType, parse_dtype
from refzoo.loaders.extras import require_extra
from refzoo.loaders.memory import require_memory
from refzoo.loaders.opening import open_tokenizer, read_as_stored, read_checkpoint, read_tokenizer
from refzoo.loaders.other_keys import read_other_keys
from refzoo.loaders.plain_numbers import plain
from refzoo.loaders.progress import progress
from refzoo.loaders.registry import Task, architecture_for, architecture_of
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.loaders.weights import Plan, dense_sizes, fill, plan
from refzoo.loaders.wrappers import unwrapped
from refzoo.models import CausalLM, DecoderConfig, HeadConfig, ModelConfig, ModelModule, Pooled, backbone_of
from refzoo.ops.devices import device_of
from refzoo.ops.errors import RefzooError, blame, require

from .arguments import require_count
from .classifying.classifying import ClassifierModel
from .classifying.reranking import RerankModel
from .decision.answering import DecisionModel
from .devices import Device, Devices, Spread, entries_of, is_auto, is_one_device
from .embedding.embedding import EmbeddingModel
from .fast.cpu.dense import speed_up_rows
from .fast.packed import pack, packed_sizes
from .model import AnyModel, Model, can_fuse, require_fusable
from .speech.transcribing import SpeechModel
from .text.language import LanguageModel

LoadedModel = LanguageModel | DecisionModel | EmbeddingModel | RerankModel | ClassifierModel | SpeechModel
WRAPPERS: dict[Task, type[LoadedModel]] = {
    LanguageModel.task: LanguageModel,
    DecisionModel.task: DecisionModel,
    EmbeddingModel.task: EmbeddingModel,
    RerankModel.task: RerankModel,
    ClassifierModel.task: ClassifierModel,
    SpeechModel.task: SpeechModel,
}


class SharedLoadOptions(TypedDict, total=False):
    """The options of `load` that two sources can share."""

    device: Devices
    gpu_layers: int | None
    dtype: DType
    packed: bool
    fused: bool | None
    tokenizer: Source | Tokenizer | None
    context: int | None
    task: str | None


class LoadOptions(SharedLoadOptions, total=False):
    """What the functions that take a source or a loaded model pass on to `load`."""

    revision: str | None
    base: Source | BaseName | None


def load(
    source: Source,
    device: Devices = "cpu",
    dtype: DType = torch.float32,
    packed: bool = False,
    *,
    tokenizer: Source | Tokenizer | None = None,
    encoder: bool = True,
    cuda_graph: bool = False,
    fused: bool | None = None,
    revision: str | None = None,
    base: Source | BaseName | None = None,
    context: int | None = None,
    task: str | None = None,
    gpu_layers: int | None = None,
) -> LoadedModel:
    """Opens a GGUF, a folder or a hub id in the wrapper of its task, such as a `LanguageModel`.

    With `packed`, quantised and 16-bit matrices stay as they are stored. `fused` decodes in compiled code, on the
    CPU in float32, and by default comes with `packed`. `cuda_graph` decodes with a static cache and a CUDA graph.
    `tokenizer` replaces the checkpoint's own. With `encoder=False`, a speech model is its decoder alone.
    `revision` is a commit, a branch or a tag on the hub. Where the source is an adapter, `base` stands in for the
    model that it names. `context` is the longest sequence; with LongRoPE it chooses the factors. `task` is
    "embedding" or "rerank" for a file that does not say so itself, or "text" for the language model in one that does.

    `device` is one device, a map such as {"": "cuda", "*.experts": "cpu"}, or "auto", which fills the GPUs and puts
    the rest on the CPU. `gpu_layers` puts so many of the last layers on GPUs, counted as llama.cpp does.
    """
    spread = parse_spread(device, gpu_layers)
    dtype = parse_dtype(dtype)
    require(not (fused and cuda_graph), "fused and cuda_graph are two ways to decode; choose one")
    if packed and CPU in spread.devices:
        require_extra("fast", "packed=True")
    if fused:
        require_fusable(spread.devices, dtype)

    container, where, commit = resolve_source(source, revision=revision)
    checkpoint = _with_context(read_checkpoint(container, base, task=task), context)
    name = str(container)
    wrapper = WRAPPERS[architecture_of(checkpoint.config).task]
    if (fused or cuda_graph) and not wrapper.decodes:
        option = "fused" if fused else "cuda_graph"
        warnings.warn(
            f"{name}: this {wrapper.task} model takes no decode step, so {option} changes nothing", stacklevel=2
        )
    with blame(name):
        if not isinstance(tokenizer, Tokenizer):
            tokenizer = _own_tokenizer(checkpoint) if tokenizer is None else load_tokenizer(tokenizer)
        planned = plan(checkpoint, narrow=None if encoder else wrapper._without_encoder)
        metadata = checkpoint.metadata
        adapter = checkpoint.adapter
        below = checkpoint.base or checkpoint
        origin = below.origin
        other_keys = read_other_keys(below.container, planned.module.config, whole=not planned.skipped)
        del checkpoint, container, below  # A GGUF's header, with its vocabulary, takes tens of megabytes.
        devices = spread.device_map(planned.module, partial(_sizes, planned, dtype, packed))
        module = _materialise(planned, devices, dtype, packed)
    if wrapper.decodes:
        speed_up_rows(module)

    model = wrap(module, tokenizer, metadata, where)
    model.stored = planned.merged()
    model.adapter = adapter
    model.base = origin
    model.other_keys = other_keys
    model.revision = commit
    model.cuda_graph = cuda_graph
    model.fused = packed and not cuda_graph and can_fuse(model.devices.values(), dtype) if fused is None else fused
    return model


def _with_context(checkpoint: Checkpoint, context: int | None) -> Checkpoint:
    if context is None:
        return checkpoint
    config = checkpoint.config
    with blame(checkpoint.container):
        if not isinstance(config, DecoderConfig | HeadConfig):
            raise RefzooError("context is for models that read text; leave it out")
        return replace(checkpoint, config=config.with_context(require_count("context", context)))


def _own_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    tokenizer = read_tokenizer(checkpoint.container, checkpoint.base)
    if checkpoint.mend_tokenizer:
        checkpoint.mend_tokenizer(tokenizer)
    return tokenizer


def chosen_context(config: ModelConfig) -> int | None:
    """The `context` that a model was loaded with."""
    backbone = backbone_of(config)
    return backbone.chosen_context if backbone else None


def language_model_under(model: AnyModel) -> LanguageModel:
    """The model's source as a language model, on the very backbone of `model`. Only the head is read again."""
    require(model.source, f"{model.name} was made in memory, and so has no language head")
    pooled = unwrapped(model.module)
    assert isinstance(pooled, Pooled)
    container = open_source(model.source, revision=model.revision)
    checkpoint = read_checkpoint(container, model.base, task=LanguageModel.task)
    with blame(container):
        planned = plan(_with_context(checkpoint, chosen_context(model.config)))
        module = planned.module
        assert isinstance(module, CausalLM)
        module.model = pooled.model
        is_tied = module.config.tie_word_embeddings
        if is_tied and not model.packed:
            module.lm_head.weight = pooled.model.embed_tokens.weight
        head_device = (is_tied and device_of(pooled.model.embed_tokens)) or model.device
        _materialise(planned, DeviceMap.all_on(head_device), model.dtype, model.packed)
    language = LanguageModel(module, model.tokenizer, model.metadata, model.source)
    language.stored = planned.merged()
    language.revision = model.revision
    language.adapter = model.adapter
    language.base = model.base
    language.fused = model.fused
    return language


def wrap(module: ModelModule, tokenizer: Tokenizer, metadata: dict[str, Any], source: str = "") -> LoadedModel:
    """The module in the wrapper of its task."""
    wrapper: Callable[..., LoadedModel] = WRAPPERS[architecture_of(module.config).task]
    return wrapper(module, tokenizer, metadata, source)


def _sizes(planned: Plan, dtype: torch.dtype, packed: bool, devices: DeviceMap) -> dict[str, int]:
    return packed_sizes(planned, dtype, devices) if packed else dense_sizes(planned.module, dtype)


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
    known = list(LoadOptions.__annotations__)
    unknown = [name for name in options if name not in known]
    require(not unknown, f"unknown option {', '.join(unknown)}; loading takes {', '.join(known)}")
    if not isinstance(model, Model):
        return load(model, **options)
    agrees = {
        "device": "device" not in options or _lies_on(model, options["device"]),
        "gpu_layers": options.get("gpu_layers") is None,
        "dtype": parse_dtype(options.get("dtype", model.dtype)) == model.dtype,
        "fused": options.get("fused") in (None, model.fused),
        "tokenizer": options.get("tokenizer") is None,
        "revision": options.get("revision") in (None, model.revision),
        "base": options.get("base") is None,
        "context": options.get("context") is None or options["context"] == chosen_context(model.config),
        "task": architecture_for(options.get("task") or model.task).task == model.task,
    }
    for name, is_so in agrees.items():
        require(is_so, f"the model is already loaded; give its {name} to refzoo.load")
    return model


def _lies_on(model: AnyModel, device: Devices) -> bool:
    if not is_one_device(device):
        return device == model.devices
    return {own.type for own in model.devices.values()} == {parse_device(device).type}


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

    With `names="file"` they are as the file has them, which works for any architecture. Without `task`, an
    embedder's or a reranker's folder gives its language model, as in `load_config`.
    """
    device = parse_device(device)
    dtype = parse_dtype(dtype)
    container = open_source(source, revision=revision)
    require(names in ("module", "file"), f"names must be 'module' or 'file', not {names!r}")
    with blame(container):
        if names == "module":
            planned = plan(read_checkpoint(container, base, task=task) if task else read_as_stored(container, base))
            return dict(_materialise(planned, DeviceMap.all_on(device), dtype, packed=False).state_dict())
        require(task is None, "with names='file' the tensors are the same for every task; leave out task")
        require(base is None, "with names='file' an adapter gives its own tensors alone; leave out base")
        stored = container.tensors()
        require_readable(stored.values())
        tensors = {}
        values = sum(tensor.numel for tensor in stored.values())
        require_memory(values * dtype.itemsize, device, {"dtype bfloat16": values * 2})
        with progress("Loading", "bytes", total=values * dtype.itemsize) as bar:
            for name, tensor in stored.items():
                tensors[name] = tensor.read(dtype, device)
                bar.update(tensors[name].nbytes)
        return tensors


def load_config(
    source: Source,
    *,
    revision: str | None = None,
    base: Source | BaseName | None = None,
    context: int | None = None,
    task: str | None = None,
) -> ModelConfig:
    """The config of `refzoo.models` that builds this checkpoint's module.

    Without `task`, an embedder's or a reranker's folder gives the language model that its config.json describes.
    """
    container = open_source(source, headers_only=True, revision=revision)
    checkpoint = read_checkpoint(container, base, True, task) if task else read_as_stored(container, base, True)
    return _with_context(checkpoint, context).config


def config_of(source: Source, revision: str | None, base: Source | BaseName | None, task: str | None) -> ModelConfig:
    """That of the model which `load` would give. No weights are read."""
    container = open_source(source, headers_only=True, revision=revision)
    return read_checkpoint(container, base, headers_only=True, task=task).config


def load_tokenizer(source: Source, *, revision: str | None = None, base: Source | None = None) -> Tokenizer:
    path = os.fspath(source) if isinstance(source, os.PathLike) else source
    is_file = isinstance(path, str) and os.path.basename(path) == "tokenizer.json" and os.path.isfile(path)
    place = os.path.dirname(os.path.abspath(path)) if is_file else source
    return open_tokenizer(open_source(place, headers_only=True, revision=revision), base)


def parse_spread(device: Devices, gpu_layers: int | None = None) -> Spread:
    if is_auto(device):
        require(gpu_layers is None, 'the device "auto" counts the layers itself; leave out gpu_layers')
        return Spread({}, _all_gpus() if torch.cuda.device_count() else [], is_auto=True)
    if is_one_device(device):
        by_pattern = {"": parse_device(device)}
    else:
        names = {path: f"cuda:{name}" if isinstance(name, int) else name for path, name in entries_of(device).items()}
        by_pattern = {path: parse_device(name) for path, name in names.items()}
    if gpu_layers is None:
        return Spread(by_pattern)
    count = plain(gpu_layers)
    if type(count) is not int:
        raise RefzooError(f"gpu_layers must be a whole number, or -1 for all, not {gpu_layers!r}")
    chosen = by_pattern.pop("", CPU)
    if count == 0:
        return Spread(by_pattern, [], count)
    is_one_gpu = chosen.type != "cpu" and chosen.index is not None
    with blame("gpu_layers"):
        return Spread(by_pattern, [chosen] if is_one_gpu else _all_gpus(), count)


def _all_gpus() -> list[torch.device]:
    """Where there is none, `parse_device` says so."""
    return [parse_device(f"cuda:{number}") for number in range(max(1, torch.cuda.device_count()))]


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
    return CPU if parsed.type == "cpu" else parsed
