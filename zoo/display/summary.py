"""The result of `inspect`, and how it is shown."""

from typing import Any, TypedDict

from refzoo.loaders.memory import human_size

from .showing import Report, as_text, facts, heading, join, shorten, table, text_table
from .terminal import inert_line

SHOWN_APART = ("metadata", "tensors", "config")

JsonObject = dict[str, Any]


class TensorFacts(TypedDict):
    name: str
    type: str
    shape: list[int]
    bytes: int


class Summary(Report):
    """A description of a checkpoint. It is a dict, and prints as a table."""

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
    tokenizer: JsonObject | None
    config: JsonObject
    base: JsonObject  # This key is present only for an adapter whose base model could be opened.
    skipped: dict[str, int]  # This key is present only if the model ignores some of the file's tensors.
    metadata: JsonObject  # This key and the next are present only if they were asked for.
    tensors: list[TensorFacts]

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
        kinds = ", ".join(self["bytes_by_type"])
        return inert_line(f"Summary({as_text(self['architecture'])}, {self['parameters']:,} parameters, {kinds})")

    def _html(self) -> str:
        overview = facts(self["name"] or self["source"], self._overview())
        return overview + join(heading(title) + table(rows) for title, rows in self._tables().items())
