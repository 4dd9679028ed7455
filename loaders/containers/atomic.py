"""Writes that either finish or leave what was there."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from safetensors import SafetensorError

from refzoo.ops.errors import RefzooError, blame

from .destinations import file_destination, folder_destination
from .journal import Leaving, swap
from .scratch import files_under, scratch_folder, sync_folder, sync_tree


@contextmanager
def replacing_file(target: Path) -> Iterator[Path]:
    """Gives a path to write. When the block ends without an error it becomes `target`, or what `target` links to."""
    destination = file_destination(target)
    with _writing(target), scratch_folder(destination.parent) as scratch:
        new = scratch / "new"
        yield new
        _settle(new, scratch)
        os.replace(new, destination)
        sync_folder(destination.parent)


def replacing_folder(target: Path, stale: Iterable[str] = ()) -> AbstractContextManager[Path]:
    """Gives a folder to fill. Its files then move into `target`, all or none.

    Files there that match a pattern in `stale` go, since they would be read as part of the new
    content. All others stay.
    """
    return updating_folder(target, lambda root, _: matching(root, stale))


@contextmanager
def updating_folder(target: Path, leaving: Leaving) -> Iterator[Path]:
    """As `replacing_folder`, where `leaving` chooses the files that go, while no other writer can change them.

    A link to a file in the folder is itself replaced, so that a model which shares that file keeps it.
    """
    root = folder_destination(target)
    with _writing(target), scratch_folder(root if os.path.isdir(root) else root.parent) as scratch:
        new = scratch / "new"
        new.mkdir()
        yield new
        for name in files_under(new):
            _settle(new / name, scratch)
        if root.exists():
            swap(scratch, root, leaving)
        else:
            sync_tree(new)
            os.replace(new, root)
            sync_folder(root.parent)


def matching(root: Path, patterns: Iterable[str]) -> set[str]:
    """The names under `root` that match a pattern. Links count, even where they lead nowhere."""
    found = set()
    for pattern in patterns:
        folder, _, last = pattern.rpartition("/")
        found |= {path for path in (root / folder).glob("*") if path.match(last)}
    return {path.relative_to(root).as_posix() for path in found}


@contextmanager
def _writing(target: Path) -> Iterator[None]:
    with blame(target):
        try:
            yield
        except SafetensorError as error:
            raise RefzooError(f"could not be written ({error})") from error


def _settle(path: Path, scratch: Path) -> None:
    """Puts the file on the disk, with the permissions of any new file: safetensors makes its own private."""
    probe = scratch / "probe"
    probe.touch()
    shutil.copymode(probe, path)
    with path.open("r+b") as file:
        os.fsync(file.fileno())
