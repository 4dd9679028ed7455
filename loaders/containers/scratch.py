"""The hidden folder that a writer works in. A lock tells a live writer's folder from one that a kill left."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

PREFIX = ".refzoo-"
SUFFIX = ".tmp"
LOCK = "lock"
Writer = Literal["alive", "dead", "unknown"]


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A folder in `parent`, so that a rename from it is atomic. Its lock holds wherever the folder is moved."""
    parent.mkdir(parents=True, exist_ok=True)
    _sweep(parent)
    scratch = Path(tempfile.mkdtemp(SUFFIX, PREFIX, parent))
    try:
        with (scratch / "unlocked").open("wb") as file:
            if _lock(file) == "dead":
                # The file gets its name once it is locked, so that nobody takes this writer for a dead one.
                os.rename(file.name, scratch / LOCK)
            else:
                file.close()  # Windows cannot move a folder that holds an open file.
            yield scratch
    finally:
        _remove(scratch)


@contextmanager
def writer_of(scratch: Path) -> Iterator[Writer]:
    """What became of the folder's writer. A dead writer's folder is the caller's alone until the block ends."""
    try:
        file = (scratch / LOCK).open("r+b")
    except OSError:
        yield "unknown"
        return
    with file:
        writer = _lock(file)
        if writer == "dead" and not _is_at(file, scratch / LOCK):
            writer = "alive"  # It has just finished, and the folder's name may be the next writer's.
        yield writer


def _lock(file: BinaryIO) -> Writer:
    """Takes the file's lock if no living process has it. Windows and some network file systems cannot tell."""
    if sys.platform == "win32":
        return "unknown"
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return "alive"
    except OSError:
        return "unknown"
    return "dead"


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _sweep(parent: Path) -> None:
    """Deletes the half-written files of writers that were killed, which may be gigabytes."""
    for scratch in parent.glob(f"{PREFIX}*{SUFFIX}"):
        with writer_of(scratch) as writer:
            if writer == "dead":
                _remove(scratch)


def _remove(scratch: Path) -> None:
    """The lock goes last, so that a folder whose removal was cut off is still swept."""
    if scratch.is_symlink():
        return  # No writer makes a link, and what it leads to is not ours to delete.
    with suppress(OSError):
        for entry in scratch.iterdir():
            if entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.name != LOCK:
                entry.unlink()
    shutil.rmtree(scratch, ignore_errors=True)


def files_under(folder: Path) -> list[str]:
    """The names of the files and links at any depth."""
    found = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def sync_folder(folder: Path) -> None:
    """Puts the folder's names on the disk, where the system can, so that a rename outlasts a power loss."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync_tree(top: Path) -> None:
    for folder, _, _ in os.walk(top):
        sync_folder(Path(folder))
