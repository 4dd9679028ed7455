"""What a checkpoint says about itself, without reading its weights."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NotRequired, TypedDict, overload

import numpy as np
import torch

from refzoo.loaders.checkpoint import Checkpoint
from refzoo.loaders.containers.folders import Folder
from refzoo.loaders.containers.sources import Gguf, Source, resolve_source
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.dtypes import dtype_name
from refzoo.loaders.memory import human_size
from refzoo.loaders.opening import read_checkpoint, read_tokenizer
from refzoo.loaders.registry import architecture_of
from refzoo.loaders.weights import plan
from refzoo.models import DecoderConfig, ModelConfig
from refzoo.ops import RopeConfig
from refzoo.ops.errors import RefzooError

from .display import Report, as_text, facts, heading, join, shorten, table, text_table

LISTED = 16  # A long list, such as the vocabulary, is cut to this many items.
SHOWN_APART = ("metadata", "tensors", "config")
DENSE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

JsonObject = dict[str, Any]


class TokenizerFacts(TypedDict):
    kind: str | None
    pre: NotRequired[str | None]  # a GGUF's name for the pre-tokenizer
    chat_template: bool
    tokens: int


class TensorFacts(TypedDict):
    name: str
    type: str
    shape: list[int]
    bytes: int


class Summary(Report):
    """It prints as a table."""

    source: str
    revision: str | None
    name: str | None
    container: str
    architecture: str
    task: str | None
    refusal: str | None
    parameters: int
    tensor_count: int
    bytes_by_type: dict[str, int]
    memory: dict[str, int]  # the bytes that the weights need in each dtype, and packed
    rope: JsonObject | None
    tokenizer: TokenizerFacts | None
    config: JsonObject
    skipped: dict[str, int]  # This key is there only if the model passes over some of the file's tensors.
    metadata: JsonObject  # This key and the next are there only if they were asked for.
    tensors: list[TensorFacts]

    if TYPE_CHECKING:

        @overload
        def __getitem__(self, key: Literal["source", "container", "architecture"]) -> str: ...
        @overload
        def __getitem__(self, key: Literal["revision", "name", "task", "refusal"]) -> str | None: ...
        @overload
        def __getitem__(self, key: Literal["parameters", "tensor_count"]) -> int: ...
        @overload
        def __getitem__(self, key: Literal["bytes_by_type", "memory", "skipped"]) -> dict[str, int]: ...
        @overload
        def __getitem__(self, key: Literal["config", "metadata"]) -> JsonObject: ...
        @overload
        def __getitem__(self, key: Literal["rope"]) -> JsonObject | None: ...
        @overload
        def __getitem__(self, key: Literal["tokenizer"]) -> TokenizerFacts | None: ...
        @overload
        def __getitem__(self, key: Literal["tensors"]) -> list[TensorFacts]: ...
        @overload
        def __getitem__(self, key: str) -> Any: ...
        def __getitem__(self, key: str) -> Any: ...

    def _overview(self) -> dict[str, object]:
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


class Description(NamedTuple):
    """What a checkpoint's keys say of the model."""

    architecture: str
    task: str | None
    name: object
    config: JsonObject
    rope: JsonObject | None


def inspect(source: Source, metadata: bool = False, tensors: bool = False, *, revision: str | None = None) -> Summary:
    """Describes any GGUF or model folder. Where refzoo cannot run it, `refusal` says why."""
    container, _, commit = resolve_source(source, headers_only=True, revision=revision)
    keys = _keys(container)
    stored = _stored(container)
    parameters = sum(tensor.numel for tensor in stored)
    checkpoint = None
    refusal = None
    skipped: Mapping[str, int] = {}
    try:
        checkpoint = read_checkpoint(container)
        weights = checkpoint.weights()  # On the hub this fetches headers, so the plan does not ask again.
        skipped = weights.skipped
        module = plan(replace(checkpoint, weights=lambda: weights), compare_copies=False).module
        parameters = sum(weight.numel() for weight in module.parameters())
    except RefzooError as error:
        refusal = str(error)
    described = _describe_known(checkpoint) if checkpoint else _describe_unknown(container, keys)

    by_type: Counter[str] = Counter()
    for tensor in stored:
        by_type[tensor.kind] += tensor.nbytes
    memory = {dtype_name(dtype): parameters * dtype.itemsize for dtype in DENSE_DTYPES}
    memory["packed"] = by_type.total()
    summary = Summary(
        source=str(container.path if isinstance(container, Gguf) else container.root),
        revision=commit,
        name=str(described.name) if described.name else None,
        container="GGUF" if isinstance(container, Gguf) else "safetensors",
        architecture=described.architecture,
        task=described.task,
        refusal=refusal,
        parameters=parameters,
        tensor_count=len(stored),
        bytes_by_type=dict(by_type.most_common()),
        memory=memory,
        rope=_plain(described.rope),
        tokenizer=_plain(_tokenizer(container)),
        config=_plain(described.config),
    )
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


def _describe_known(checkpoint: Checkpoint) -> Description:
    config, rope = _fields_and_rope(checkpoint.config)
    task = architecture_of(checkpoint.config).task
    return Description(checkpoint.config.model_type, task, checkpoint.metadata.get("name"), config, rope)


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


def _describe_unknown(container: Gguf | Folder, keys: JsonObject) -> Description:
    """A model that refzoo cannot read is described in the file's own words."""
    if isinstance(container, Gguf):
        architecture = container.architecture
        settings = container.settings(f"{architecture}.").values
    else:
        architecture = str(keys.get("model_type", ""))
        settings = keys
    rope = {key: value for key, value in settings.items() if key.startswith("rope")}
    config = {key: value for key, value in settings.items() if key not in rope}
    return Description(architecture, None, keys.get("general.name"), config, rope or None)


def _stored(container: Gguf | Folder) -> list[Stored]:
    has_weights = isinstance(container, Gguf) or container.weights_file or container.glob("*.safetensors")
    return list(container.tensors().values()) if has_weights else []


def _keys(container: Gguf | Folder) -> JsonObject:
    if isinstance(container, Gguf):
        return container.metadata
    with container.settings("config.json", optional=bool(container.glob("*.safetensors"))) as settings:
        return dict(settings.values)


def _tokenizer(container: Gguf | Folder) -> TokenizerFacts | None:
    if isinstance(container, Gguf):
        keys = container.settings("tokenizer.").values
        tokens = keys.get("ggml.tokens")
        if not isinstance(tokens, list):
            return None
        return TokenizerFacts(
            kind=keys.get("ggml.model"),
            pre=keys.get("ggml.pre"),
            chat_template="chat_template" in keys,
            tokens=len(tokens),
        )
    if "tokenizer.json" not in container:
        return None
    tokenizer = read_tokenizer(container)
    return TokenizerFacts(
        kind=type(tokenizer.backend.model).__name__,
        chat_template=bool(tokenizer.chat_template),
        tokens=len(tokenizer),
    )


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
