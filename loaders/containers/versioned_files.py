"""refzoo's own files: safetensors, with a JSON object that starts with `format` and `format_version`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from refzoo.ops.errors import blame, require

from .atomic import replacing_file
from .json_files import parse_json
from .safetensors_reader import open_safetensors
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
        self.require_replaceable(path)
        document = json.dumps({"format": self.name, "format_version": self.version, **about})
        contiguous = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        with replacing_file(path) as file:
            save_file(contiguous, file, {METADATA_KEY: document})

    def read(self, path: Path) -> tuple[Settings, dict[str, Stored]]:
        """The JSON and the tensors."""
        about, stored = _open(path)
        with blame(path):
            require(self._describes(about), f"this is not {self.kind}{self.advice}")
            require(about.size("format_version") <= self.version, "it was written by a newer refzoo; upgrade refzoo")
        return about, stored

    def require_replaceable(self, path: Path) -> None:
        require_replaceable(path, self.kind, self._is_format_of)

    def _is_format_of(self, path: Path) -> bool:
        about, _ = _open(path)
        return self._describes(about)

    def _describes(self, about: Settings) -> bool:
        return about.values.get("format") == self.name


def _open(path: Path) -> tuple[Settings, dict[str, Stored]]:
    metadata, stored = open_safetensors(path)
    with blame(path):
        document = Settings(metadata).get(METADATA_KEY, str, "{}")
        return Settings(parse_json(document)), stored
