"""refzoo's own files: safetensors, with a JSON object that starts with `format` and `format_version`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from refzoo.loaders.shards import Gather, by_first_process
from refzoo.ops.errors import blame, require

from .atomic import replacing_file
from .gguf_writer import Entry
from .json_files import parse_json
from .safetensors_reader import open_safetensors
from .safetensors_writer import kind_of, write_safetensors
from .settings import Settings
from .stored import Stored
from .user_paths import require_replaceable

METADATA_KEY = "refzoo"  # There is only this key, since safetensors writes several in a random order.


@dataclass(frozen=True)
class VersionedFormat:
    name: str
    version: int
    kind: str  # for messages, such as "a golden"
    advice: str = ""  # for someone who gave another file in its place

    def write(self, path: Path, tensors: Mapping[str, Tensor], about: Mapping[str, object]) -> None:
        """If any tensor is sharded, every process calls this, and the first writes."""
        document = json.dumps({"format": self.name, "format_version": self.version, **about})

        def write_file(gather: Gather) -> None:
            self.require_replaceable(path)
            entries = {
                name: Entry(tuple(tensor.shape), kind_of(tensor.dtype), partial(gather, tensor))
                for name, tensor in tensors.items()
            }
            with replacing_file(path) as file:
                write_safetensors(file, entries, {METADATA_KEY: document})

        by_first_process(tensors.values(), write_file)

    def read(self, path: Path) -> tuple[Settings, dict[str, Stored]]:
        """The JSON and the tensors."""
        about, stored = _open(path)
        with blame(path):
            require(about.values.get("format") == self.name, f"this is not {self.kind}{self.advice}")
            require(about.size("format_version") <= self.version, "it was written by a newer refzoo; upgrade refzoo")
        return about, stored

    def require_replaceable(self, path: Path) -> None:
        require_replaceable(path, self.kind, self._is_format_of)

    def _is_format_of(self, path: Path) -> bool:
        about, _ = _open(path)
        return about.values.get("format") == self.name


def _open(path: Path) -> tuple[Settings, dict[str, Stored]]:
    metadata, stored = open_safetensors(path)
    with blame(path):
        document = Settings(metadata).get(METADATA_KEY, str, "{}")
        return Settings(parse_json(document)), stored
