"""Checks on a path that a user gives, and where a write to it lands once its links are followed."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from refzoo.ops.errors import RefzooError, blame, require

# Each entry of these folders is a link to a stream that a process has open.
DESCRIPTOR_FOLDERS = ("/proc/*/fd", "/proc/*/task/*/fd", "/dev/fd")
REPOSITORY_PREFIXES = ("models--", "datasets--", "spaces--")
SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"


def user_path(given: str | os.PathLike[str]) -> Path:
    """The path with `~` expanded. It need not exist, but one that is too long or that loops is refused."""
    require(isinstance(given, str | os.PathLike), f"expected a path, not {given!r}")
    with blame(given):
        path = Path(os.path.expanduser(given))
    with blame(path), suppress(FileNotFoundError):
        path.stat()
    return path


def require_replaceable(path: Path, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """Lets a writer go on if `path` is free, empty, or a file of the `kind` that it writes, such as "a golden".

    `is_of_kind` may raise a `RefzooError` in place of returning False, as a reader does for a file of another kind.
    """
    file_destination(path)
    with blame(path):
        if not path.exists() or path.stat().st_size == 0:
            return
        with suppress(RefzooError):
            if is_of_kind(path):
                return
        raise RefzooError(f"this file is not {kind}, so it is not overwritten; choose another name, or delete it first")


def file_destination(target: Path) -> Path:
    """The file that a write to `target` replaces or makes. A link into the hub's cache is itself replaced."""
    require(not os.path.isdir(target), f"{target}: this is a folder; give a file name")
    place = _place(target)
    if not _in_hub_cache(place) and _in_hub_cache(Path(os.path.realpath(place))):
        return _destination(place.parent) / place.name
    return _destination(target)


def folder_destination(target: Path) -> Path:
    """The folder that a write to `target` fills or makes."""
    destination = _destination(target)
    require(not destination.is_file(), f"{target}: this is a file; give a folder name")
    return destination


def nearest_folder(path: Path) -> Path:
    """`path`, or the first folder above it that exists."""
    return next(place for place in (path, *path.parents) if place.is_dir())


def is_inside(root: Path, name: str) -> bool:
    """Whether the entry `name` lies under `root` itself, and not behind `..` or a link to another folder."""
    if "\0" in name or ".." in Path(name).parts:
        return False
    return _place(root / name).is_relative_to(os.path.realpath(root))


def _destination(target: Path) -> Path:
    """Follows links one at a time, since none of them may be in the hub's cache or stand for a stream."""
    with blame(target):
        with suppress(FileNotFoundError):
            mode = target.stat().st_mode  # This also refuses a path that loops or is too long.
            require(stat.S_ISREG(mode) or stat.S_ISDIR(mode), "this is a device, a pipe or a socket; give a file name")
        place = _place(target)
        is_stream = any(place.parent.match(pattern) for pattern in DESCRIPTOR_FOLDERS)
        require(not is_stream, "this is a link to an open stream, such as standard output; give a file name")
        require(not _in_hub_cache(place), "this is in the hub's cache, which must not be changed; choose another place")
        if place.is_symlink():
            return _destination(place.parent / place.readlink())
        require(os.access(nearest_folder(place), os.W_OK), f"cannot write in {nearest_folder(place)}")
        return place


def _place(path: Path) -> Path:
    """The absolute path, with the links in its folders followed. Its last part may still be a link."""
    if path.name in ("", ".."):
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent), path.name)


def _in_hub_cache(place: Path) -> bool:
    """A cache is known by its layout, since a user may have several of them anywhere."""
    for folder in (place, *place.parents):
        if folder.name in ("blobs", "snapshots") and folder.parent.name.startswith(REPOSITORY_PREFIXES):
            return True
        if folder.name == "blobs" and os.path.exists(folder / SHARED_BLOBS_MARKER):
            return True
    return False
