"""The result of `inspect`, and how it is shown."""

from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict, overload

from refzoo.loaders.memory import human_size

from .display import Report, as_text, facts, heading, join, shorten, table, text_table
from .terminal import inert_line

SHOWN_APART = ("metadata", "tensors", "config")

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


class BaseFacts(TypedDict):
    source: str
    revision: str | None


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
    base: BaseFacts  # This key is there only for an adapter whose base could be opened.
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
        def __getitem__(self, key: Literal["base"]) -> BaseFacts: ...
        @overload
        def __getitem__(self, key: Literal["tensors"]) -> list[TensorFacts]: ...
        @overload
        def __getitem__(self, key: str) -> Any: ...
        def __getitem__(self, key: str) -> Any: ...

    def _overview(self) -> dict[str, object]:
        rows = {key: value for key, value in self.items() if key not in SHOWN_APART and value is not None}
        for key in ("bytes_by_type", "memory"):
            rows[key] = {kind: human_size(size) for kind, size in self[key].items()}
        if "base" in self:
            base = self["base"]
            rows["base"] = f"{base['source']} at {base['revision']}" if base["revision"] else base["source"]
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
        return inert_line(f"Summary({as_text(self['architecture'])}, {self['parameters']:,} parameters, {kinds})")

    def _html(self) -> str:
        overview = facts(self["name"] or self["source"], self._overview())
        return overview + join(heading(title) + table(rows) for title, rows in self._tables().items())
