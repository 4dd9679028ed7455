"""Writes that either finish or leave what was there."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from refzoo.ops.errors import RefzooError, blame, require


@contextmanager
def _scratch(target: Path, parent: Path) -> Iterator[Path]:
    """An empty folder on the target's file system, so that a rename from it is atomic."""
    with blame(target):
        parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".refzoo-", suffix=".tmp", dir=parent))
        try:
            yield scratch
        except SafetensorError as error:
            raise RefzooError(f"could not be written ({error})") from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _settle(path: Path, scratch: Path) -> None:
    """Puts the file on the disk, with the permissions of any new file: safetensors makes its own private."""
    probe = scratch / "probe"
    probe.touch()
    shutil.copymode(probe, path)
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing_file(target: Path) -> Iterator[Path]:
    """Gives a path to write. It becomes `target` when the block ends without an error."""
    require(target.is_file() or not target.exists(), f"{target}: this is a folder or a device; give a file name")
    with _scratch(target, target.parent) as scratch:
        yield scratch / "new"
        _settle(scratch / "new", scratch)
        os.replace(scratch / "new", target)


@contextmanager
def replacing_folder(target: Path, stale: Iterable[str] = ()) -> Iterator[Path]:
    """Gives a folder to fill. Its files then move into `target`, all or none.

    Files there that match a pattern in `stale` go, since they would be read as part of the new
    content. All others stay.
    """
    require(target.is_dir() or not target.exists(), f"{target}: this is a file; give a folder name")
    with _scratch(target, target if target.is_dir() else target.parent) as scratch:
        new = scratch / "new"
        new.mkdir()
        yield new
        files = [path for path in new.rglob("*") if path.is_file()]
        for path in files:
            _settle(path, scratch)
        if not target.exists():
            os.replace(new, target)
            return
        arriving = [(path, target / path.relative_to(new)) for path in files]
        leaving = {path for pattern in stale for path in target.glob(pattern)} | {path for _, path in arriving}
        aside = [
            (path, scratch / f"old-{index}")
            for index, path in enumerate(leaving)
            if path.is_file() or path.is_symlink()
        ]
        _move_all(aside + arriving)


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    started: list[tuple[Path, Path]] = []
    try:
        for origin, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            started.append((origin, destination))
            os.replace(origin, destination)
    except BaseException:
        for origin, destination in reversed(started):
            if not os.path.lexists(origin):
                os.rename(destination, origin)
        raise
