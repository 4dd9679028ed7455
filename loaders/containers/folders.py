"""A folder of files on this machine."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TypeVar

from refzoo.ops.errors import blame, require

from .atomic import require_no_unfinished_save
from .json_files import MAX_BYTES, parse_json
from .magic import refuse_failed_download
from .safetensors_reader import read_safetensors
from .settings import Settings
from .stored import CHANGED, Stored, Version, merge, version_at, version_of

T = TypeVar("T")


class Folder:
    """Each access checks that no file which was read earlier has changed, so two saves are never mixed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.weights_file: str | None = None  # set where the user named one safetensors file of the folder
        self._versions: dict[Path, Version | None] = {}

    def __str__(self) -> str:
        return str(self.root)

    def __contains__(self, name: str) -> bool:
        with self._checking_for_changes():
            return os.path.isfile(self.root / name)

    def glob(self, pattern: str) -> list[str]:
        with self._checking_for_changes(), blame(self):
            return sorted(str(path.relative_to(self.root)) for path in self.root.glob(pattern))

    @contextmanager
    def _checking_for_changes(self) -> Iterator[None]:
        try:
            yield
        finally:
            # This comes before any other error, since a file that is being rewritten also looks damaged.
            require_no_unfinished_save(self.root)
            for path, version in self._versions.items():
                require(version_at(path) == version, f"{path}: {CHANGED}")

    def path(self, name: str) -> Path:
        relative = PurePosixPath(name)
        is_inside = not relative.is_absolute() and ".." not in relative.parts and "\0" not in name
        require(is_inside, f"{self}: the file name {name!r} leads outside the folder")
        require(name in self, f"{self}: {name} is missing; copy or download the whole checkpoint")
        return self.root / name

    def header(self, name: str, read: Callable[[BinaryIO, Path], T]) -> T:
        """What `read` makes of the file, which need not be all of it."""
        return self._read(name, read)

    def _read(self, name: str, read: Callable[[BinaryIO, Path], T]) -> T:
        path = self.path(name)
        with self._checking_for_changes(), blame(self.root / name), path.open("rb") as file:
            self._versions.setdefault(path, version_of(file))
            return read(file, path)

    def content(self, name: str) -> bytes:
        content = self._read(name, lambda file, _: file.read(MAX_BYTES + 1))
        require(len(content) <= MAX_BYTES, f"{self.root / name}: the file is over the limit of 64 MiB")
        return content

    def json(self, name: str) -> Any:
        content = self.content(name)
        with blame(self.root / name):
            refuse_failed_download(content[:64])
            return parse_json(content)

    @contextmanager
    def settings(self, name: str, optional: bool = False) -> Iterator[Settings]:
        """A JSON file's keys. An error inside the block names the file."""
        values = {} if optional and name not in self else self.json(name)
        with blame(self.root / name):
            yield Settings(values)

    def tensors(self, names: list[str] | None = None) -> dict[str, Stored]:
        """The tensors of the safetensors files `names`, or of the model's own."""
        headers = (self.header(name, read_safetensors) for name in names or self._weight_files())
        return merge(tensors for _, tensors in headers)

    def _weight_files(self) -> list[str]:
        if self.weights_file and not fnmatchcase(self.weights_file, "*-of-?????.safetensors"):
            return [self.weights_file]
        if "model.safetensors" in self and not self.weights_file:
            return ["model.safetensors"]
        if "model.safetensors.index.json" in self:
            with self.settings("model.safetensors.index.json") as index:
                files = index.section("weight_map")
                require(files.values, "weight_map lists no tensor")
                return sorted({files.get(name, str) for name in files.values})
        found = self.glob("*.safetensors") + self.glob("backbone/*.safetensors")
        require(found, f"{self}: there is no model.safetensors, and refzoo opens no pickles such as pytorch_model.bin")
        return found
