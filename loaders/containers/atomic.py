"""Writes into a temporary folder and then renames, so that a failed write leaves the old files as they were."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from refzoo.ops.errors import RefzooError, blame, require

from .user_paths import file_destination, folder_destination, is_inside

PREFIX = ".refzoo-"
SAVING = f"{PREFIX}saving"  # While a folder's files are being replaced, this subfolder holds the old ones.
PART_OF_OLD = "old"
ALL_OF_OLD = "earlier-model"
CONFIGS = ("config.json", "adapter_config.json")

# Given a folder and the names of the new files, this gives the old files to delete. It may refuse the save.
StaleFiles = Callable[[Path, list[str]], Iterable[str]]


@contextmanager
def replacing_file(target: Path) -> Iterator[Path]:
    """Gives a path to write. When the block ends without an error it becomes `target`, or what `target` links to."""
    destination = file_destination(target)
    with _write_errors(target), scratch_folder(destination.parent) as scratch:
        new = scratch / "new"
        yield new
        _flush(new, scratch)
        os.replace(new, destination)


def replacing_folder(target: Path, stale: Iterable[str] = ()) -> AbstractContextManager[Path]:
    """Gives a folder to fill, whose files then move into `target`.

    Files in `target` that match a pattern in `stale` are deleted. All others stay.
    """
    return updating_folder(target, lambda root, _: matching(root, stale))


@contextmanager
def updating_folder(target: Path, stale_files: StaleFiles) -> Iterator[Path]:
    """As `replacing_folder`, with a function that chooses the files to delete.

    A link to a file in the folder is itself replaced, so that a model which shares that file keeps it.
    """
    root = folder_destination(target)
    with _write_errors(target), scratch_folder(root if root.is_dir() else root.parent) as scratch:
        new = scratch / "new"
        new.mkdir()
        yield new
        for name in files_under(new):
            _flush(new / name, scratch)
        if root.exists():
            with blame(target):
                _swap(new, root, stale_files)
        else:
            os.replace(new, root)


def _swap(new: Path, root: Path, stale_files: StaleFiles) -> None:
    """Moves the old files aside, and then the new ones in. An error moves everything back."""
    require_no_unfinished_save(root)
    saving = root / SAVING
    moves = []

    def move(source: Path, destination: Path) -> None:
        moves.append((source, destination))
        destination.parent.mkdir(parents=True, exist_ok=True)
        os.replace(source, destination)

    saving.mkdir()  # Of two processes that get here at once, one fails.
    try:
        added = files_under(new)
        for name in added:
            is_free = is_inside(root, name) and not os.path.isdir(root / name)
            require(is_free, f"{name} is a folder, or is behind a link to another folder; move that, or save elsewhere")
        inside = [name for name in (*stale_files(root, added), *added) if is_inside(root, name)]
        removed = {name for name in inside if os.path.lexists(root / name) and not os.path.isdir(root / name)}
        (saving / PART_OF_OLD).mkdir()
        for name in reversed(_configs_last(removed)):
            move(root / name, saving / PART_OF_OLD / name)
        move(saving / PART_OF_OLD, saving / ALL_OF_OLD)
        for name in _configs_last(added):
            move(new / name, root / name)
    except BaseException:
        for source, destination in reversed(moves):
            if not os.path.lexists(source):
                os.replace(destination, source)
        shutil.rmtree(saving)
        raise
    os.replace(saving, new / SAVING)  # It is deleted with the temporary folder.
    for name in removed:
        for folder in Path(name).parents[:-1]:
            with suppress(OSError):  # Only a folder that is empty is removed.
                (root / folder).rmdir()


def require_no_unfinished_save(root: Path) -> None:
    saving = root / SAVING
    if os.path.isdir(saving / ALL_OF_OLD):
        advice = f"the earlier model is in {saving / ALL_OF_OLD}; move it elsewhere"
    else:
        advice = f"move any files in {saving / PART_OF_OLD} back into {root}"
    cause = f"{root}: a save into this folder is running, or was killed"
    require(not os.path.lexists(saving), f"{cause}. If it was killed, {advice}, and then delete {saving}")


def _configs_last(names: Iterable[str]) -> list[str]:
    """A config is removed first and added last, so that no program opens half of a model."""
    return sorted(names, key=lambda name: (name in CONFIGS, name))


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A temporary folder in `parent`, so that a rename from it is atomic. It is locked while it is in use."""
    parent.mkdir(parents=True, exist_ok=True)
    _delete_abandoned(parent)
    temporary = tempfile.TemporaryDirectory(".tmp", PREFIX, parent, ignore_cleanup_errors=True)
    with temporary as name, FileLock(Path(name, "lock")):
        work = Path(name, "work")
        work.mkdir()  # It is made under the lock, so a folder that has it and is not locked is abandoned.
        yield work


def _delete_abandoned(parent: Path) -> None:
    """Deletes the temporary folders of writers that were killed, which may hold gigabytes."""
    for folder in parent.glob(f"{PREFIX}*.tmp"):
        with suppress(OSError):  # A folder that is in use raises a timeout.
            if (folder / "work").is_dir() and not folder.is_symlink():
                with FileLock(folder / "lock", timeout=0):
                    shutil.rmtree(folder)


@contextmanager
def _write_errors(target: Path) -> Iterator[None]:
    """Names `target` in a failed write, and not in other errors of the caller's block, such as a bad input."""
    try:
        yield
    except SafetensorError as error:
        raise RefzooError(f"{target}: could not be written ({error})") from error
    except OSError as error:
        is_another_file = error.filename and PREFIX not in str(error.filename)
        raise RefzooError(f"{error.filename if is_another_file else target}: {error.strerror or error}") from error


def _flush(path: Path, scratch: Path) -> None:
    """Puts the file on the disk, with the permissions of any new file: safetensors makes its own private."""
    probe = scratch / "probe"
    probe.touch()
    shutil.copymode(probe, path)
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def matching(root: Path, patterns: Iterable[str]) -> set[str]:
    """The names under `root` that match a pattern. Broken links count."""
    found = set()
    for pattern in patterns:
        folder, _, last = pattern.rpartition("/")
        found |= {path for path in (root / folder).glob("*") if path.match(last)}
    return {path.relative_to(root).as_posix() for path in found}


def files_under(folder: Path) -> list[str]:
    """The names of the files and links at any depth."""
    found = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in found)
