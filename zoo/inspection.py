"""What a checkpoint says about itself, without reading its weights."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace

import numpy as np
import torch

from refzoo.loaders.adapters import peft_folder
from refzoo.loaders.containers.folders import Folder
from refzoo.loaders.containers.sources import Gguf, Source, resolve_source
from refzoo.loaders.dtypes import dtype_name
from refzoo.loaders.opening import read_checkpoint, read_tokenizer
from refzoo.loaders.registry import architecture_of
from refzoo.loaders.weights import plan
from refzoo.models import DecoderConfig, ModelConfig
from refzoo.ops import RopeConfig
from refzoo.ops.errors import RefzooError

from .display.summary import JsonObject, Summary, TensorFacts

LISTED = 16  # A long list, such as the vocabulary, is cut to this many items.
DENSE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def inspect(
    source: Source,
    metadata: bool = False,
    tensors: bool = False,
    *,
    revision: str | None = None,
    base: Source | None = None,
) -> Summary:
    """Describes any GGUF or model folder. Where refzoo cannot run it, `refusal` says why.

    An adapter's tensors are its own. Its parameters, memory and config are those of the model on its base.
    """
    container, _, commit = resolve_source(source, headers_only=True, revision=revision)
    keys = _keys(container)
    has_weights = isinstance(container, Gguf) or container.weights_file or container.glob("*.safetensors")
    stored = list(container.tensors().values()) if has_weights else []
    checkpoint = planned = refusal = None
    skipped: Mapping[str, int] = {}
    try:
        checkpoint = read_checkpoint(container, base, headers_only=True)
        weights = checkpoint.weights()  # On the hub this fetches headers, so the plan does not ask again.
        skipped = weights.skipped
        planned = plan(replace(checkpoint, weights=lambda: weights), compare_copies=False)
    except RefzooError as error:
        refusal = str(error)

    if checkpoint:
        architecture = checkpoint.config.model_type
        name = checkpoint.metadata.get("name")
        config, rope = _fields_and_rope(checkpoint.config)
    else:  # A model that refzoo cannot read is described in the file's own words.
        architecture = container.architecture if isinstance(container, Gguf) else str(keys.get("model_type", ""))
        name = keys.get("general.name")
        settings = container.settings(f"{architecture}.").values if isinstance(container, Gguf) else keys
        rope = {key: value for key, value in settings.items() if key.startswith("rope")}
        config = {key: value for key, value in settings.items() if key not in rope}
    tokenizer = _tokenizer(container)
    if checkpoint and checkpoint.adapter and checkpoint.base:
        stored = list(dict.fromkeys([*stored, *checkpoint.adapter.tensors]))  # A package has these in a subfolder.
        tokenizer = tokenizer or _tokenizer(checkpoint.base.container)

    by_type: Counter[str] = Counter()
    for tensor in stored:
        by_type[tensor.kind] += tensor.nbytes
    if planned:
        parameters = sum(weight.numel() for weight in planned.module.parameters())
    else:
        parameters = sum(tensor.numel for tensor in stored)
    memory = {dtype_name(dtype): parameters * dtype.itemsize for dtype in DENSE_DTYPES}
    memory["packed"] = by_type.total()
    if checkpoint and planned and (checkpoint.base or skipped):  # What is loaded is then not what the file holds.
        memory["packed"] = sum(tensor.nbytes for tensor in set(planned.stored.values()))
        memory["packed"] += sum(update.nbytes for update in planned.updates.values())
    summary = Summary(
        source=str(container.path if isinstance(container, Gguf) else container.root),
        revision=commit,
        name=str(name) if name else None,
        container="GGUF" if isinstance(container, Gguf) else "safetensors",
        architecture=architecture,
        task=architecture_of(checkpoint.config).task if checkpoint else None,
        refusal=refusal,
        parameters=parameters,
        tensor_count=len(stored),
        bytes_by_type=dict(by_type.most_common()),
        memory=memory,
        rope=_plain(rope or None),
        tokenizer=_plain(tokenizer),
        config=_plain(config),
    )
    if checkpoint and checkpoint.base and (origin := checkpoint.base.origin):
        summary["base"] = {"source": origin.source, "revision": origin.revision}
    if skipped:
        summary["skipped"] = dict(skipped)
    if metadata:
        summary["metadata"] = _plain(keys)
    if tensors:
        summary["tensors"] = [
            TensorFacts(name=tensor.name, type=tensor.kind, shape=list(tensor.shape), bytes=tensor.nbytes)
            for tensor in stored
        ]
    return summary


def _fields_and_rope(config: ModelConfig) -> tuple[JsonObject, JsonObject | None]:
    """The RoPE settings are taken out, to be shown apart. Under a head, they are in the backbone's config."""
    fields = asdict(config)
    rope = None
    for name, value in vars(config).items():
        if isinstance(value, RopeConfig):
            rope = fields.pop(name)
        elif isinstance(value, DecoderConfig):
            fields[name], rope = _fields_and_rope(value)
    return fields, rope


def _keys(container: Gguf | Folder) -> JsonObject:
    if isinstance(container, Gguf):
        return container.metadata
    name = peft_folder.CONFIG if peft_folder.recognise(container) else "config.json"
    with container.settings(name, optional=bool(container.glob("*.safetensors"))) as settings:
        return dict(settings.values)


def _tokenizer(container: Gguf | Folder) -> JsonObject | None:
    if isinstance(container, Gguf):
        keys = container.settings("tokenizer.").values
        tokens = keys.get("ggml.tokens")
        if not isinstance(tokens, list):
            return None
        return {
            "kind": keys.get("ggml.model"),
            "pre": keys.get("ggml.pre"),
            "chat_template": "chat_template" in keys,
            "tokens": len(tokens),
        }
    if "tokenizer.json" not in container:
        return None
    tokenizer = read_tokenizer(container)
    return {
        "kind": type(tokenizer.backend.model).__name__,
        "chat_template": bool(tokenizer.chat_template),
        "tokens": len(tokenizer),
    }


def _plain(value: object) -> object:
    """As JSON can hold it, with long lists cut."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        items = [_plain(item) for item in value[:LISTED]]
        if len(value) > LISTED:
            items.append(f"… {len(value):,} in all")
        return items
    if isinstance(value, np.generic):
        value = value.item()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
