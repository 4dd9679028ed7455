"""What a checkpoint says about itself, without reading its weights."""

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from refzoo.loaders.containers.folders import Folder
from refzoo.loaders.containers.sources import Gguf, Source, resolve_source
from refzoo.loaders.memory import human_size
from refzoo.loaders.registry import architecture_of, read_checkpoint, read_tokenizer
from refzoo.loaders.weights import plan
from refzoo.ops.errors import RefzooError

from .display import Report, as_text, facts, heading, join, shorten, table, text_table

LISTED = 16  # items shown of a long list, such as the vocabulary
SHOWN_APART = ("metadata", "tensors", "config")


class Summary(Report):
    """It prints as a table."""

    def _overview(self) -> dict[str, Any]:
        rows = {key: value for key, value in self.items() if key not in SHOWN_APART and value is not None}
        for key in ("bytes_by_type", "memory"):
            rows[key] = {kind: human_size(size) for kind, size in self[key].items()}
        return rows | {key: value for key, value in self["config"].items() if key != "rope"}

    def _tables(self) -> dict[str, list[tuple[str, ...]]]:
        tables: dict[str, list[tuple[str, ...]]] = {}
        if self.get("metadata"):
            tables["metadata"] = [(key, shorten(repr(value), 120)) for key, value in self["metadata"].items()]
        if self.get("tensors"):
            tables["tensors"] = [
                (tensor["name"], tensor["type"], str(tensor["shape"]), human_size(tensor["bytes"]))
                for tensor in self["tensors"]
            ]
        return tables

    def __str__(self) -> str:
        return "\n\n".join(map(text_table, [self._overview().items(), *self._tables().values()]))

    def __repr__(self) -> str:
        kinds = as_text(", ".join(self["bytes_by_type"]))
        return f"Summary({as_text(self['architecture'])}, {self['parameters']:,} parameters, {kinds})"

    def _html(self) -> str:
        overview = facts(self["name"] or self["source"], self._overview())
        return overview + join(heading(title) + table(rows) for title, rows in self._tables().items())


def inspect(source: Source, metadata: bool = False, tensors: bool = False, *, revision: str | None = None) -> Summary:
    """Describes any GGUF or model folder. Where refzoo cannot run it, `refusal` says why."""
    container, _, commit = resolve_source(source, headers_only=True, revision=revision)
    keys = _keys(container)
    has_weights = isinstance(container, Gguf) or container.weights_file or container.glob("*.safetensors")
    stored = list(container.tensors().values()) if has_weights else []
    parameters = sum(tensor.numel for tensor in stored)
    checkpoint = None
    refusal = None
    try:
        checkpoint = read_checkpoint(container)
        parameters = sum(weight.numel() for weight in plan(checkpoint, compare_copies=False).module.parameters())
    except RefzooError as error:
        refusal = str(error)
    declared = container.architecture if isinstance(container, Gguf) else str(keys.get("model_type", ""))
    if checkpoint:
        config = asdict(checkpoint.config)
        rope = config.get("backbone", config).pop("rope", None)
    else:
        config = dict(container.settings(f"{declared}.").values) if isinstance(container, Gguf) else dict(keys)
        rope = {key: config.pop(key) for key in list(config) if key.startswith("rope")} or None
    name = checkpoint.metadata.get("name") if checkpoint else keys.get("general.name")

    by_type: Counter[str] = Counter()
    for tensor in stored:
        by_type[tensor.kind] += tensor.nbytes
    dense = {
        str(kind).removeprefix("torch."): parameters * kind.itemsize
        for kind in (torch.float32, torch.bfloat16, torch.float16)
    }
    summary = Summary(
        source=str(container.path if isinstance(container, Gguf) else container.root),
        revision=commit,
        name=str(name) if name else None,
        container="GGUF" if isinstance(container, Gguf) else "safetensors",
        architecture=checkpoint.config.model_type if checkpoint else declared,
        task=architecture_of(checkpoint.config).task if checkpoint else None,
        refusal=refusal,
        parameters=parameters,
        tensor_count=len(stored),
        bytes_by_type=dict(by_type.most_common()),
        memory=dense | {"packed": by_type.total()},
        rope=_plain(rope),
        tokenizer=_plain(_tokenizer(container)),
        config=_plain(config),
    )
    if metadata:
        summary["metadata"] = _plain(keys)
    if tensors:
        summary["tensors"] = [
            {"name": tensor.name, "type": tensor.kind, "shape": list(tensor.shape), "bytes": tensor.nbytes}
            for tensor in stored
        ]
    return summary


def _keys(container: Gguf | Folder) -> dict[str, Any]:
    if isinstance(container, Gguf):
        return container.metadata
    with container.settings("config.json", optional=bool(container.glob("*.safetensors"))) as settings:
        return dict(settings.values)


def _tokenizer(container: Gguf | Folder) -> dict[str, Any] | None:
    if isinstance(container, Gguf):
        keys = container.settings("tokenizer.").values
        tokens = keys.get("ggml.tokens")
        described = {
            "kind": keys.get("ggml.model"),
            "pre": keys.get("ggml.pre"),
            "chat_template": "chat_template" in keys,
        }
        return described | {"tokens": len(tokens)} if isinstance(tokens, list) else None
    if "tokenizer.json" not in container:
        return None
    tokenizer = read_tokenizer(container)
    return {
        "kind": type(tokenizer.backend.model).__name__,
        "chat_template": bool(tokenizer.chat_template),
        "tokens": len(tokenizer),
    }


def _plain(value: Any) -> Any:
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
