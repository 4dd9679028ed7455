"""Where a write to a path would land, once its links are followed."""

import os
import stat
from pathlib import Path

from refzoo.ops.errors import blame, require

MAX_LINKS = 40  # Linux follows as many in a row.
# Each entry of these folders is a link to a stream that a process has open.
DESCRIPTOR_FOLDERS = ("/proc/*/fd", "/proc/*/task/*/fd", "/dev/fd")
REPOSITORY_PREFIXES = ("models--", "datasets--", "spaces--")
SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"
IN_HUB_CACHE = "this is in the hub's cache, whose files must stay as they were downloaded; choose another place"


def file_destination(target: Path) -> Path:
    """The file that a write to `target` replaces or makes. A link into the hub's cache is itself replaced."""
    with blame(target):
        places = _follow(target)
        require(not os.path.isdir(target), "this is a folder; give a file name")
        require(not _in_hub_cache(places[0]), IN_HUB_CACHE)
        return places[0] if any(_in_hub_cache(place) for place in places) else places[-1]


def folder_destination(target: Path) -> Path:
    """The folder that a write to `target` fills or makes."""
    with blame(target):
        places = _follow(target)
        require(not os.path.isfile(target), "this is a file; give a folder name")
        require(not any(_in_hub_cache(place) for place in places), IN_HUB_CACHE)
        return places[-1]


def check_member(root: Path, name: str) -> None:
    """Refuses a name in the folder `root` that a new file cannot take. A link to a file is no obstacle."""
    path = root / name
    with blame(path):
        _follow(path)
        require(not os.path.isdir(path), "this is a folder, where a file must be written; move it away")
        require(is_inside(root, name), "a link leads this file out of its folder; remove the link, or save elsewhere")


def is_inside(root: Path, name: str) -> bool:
    """Whether the entry `name` lies under `root` itself, and not behind `..` or a link to another folder."""
    if "\0" in name or ".." in Path(name).parts:
        return False
    return _place(root / name).is_relative_to(os.path.realpath(root))


def _follow(target: Path) -> list[Path]:
    """The place of `target`, and of all that it links to in turn. It must end at a file, a folder or nothing."""
    try:
        mode = target.stat().st_mode  # This also refuses a path that loops or is too long.
    except FileNotFoundError:
        pass
    else:
        require(stat.S_ISREG(mode) or stat.S_ISDIR(mode), "this is a device, a pipe or a socket; give a file name")
    places = [_place(target)]
    while True:
        place = places[-1]
        is_stream = any(place.parent.match(pattern) for pattern in DESCRIPTOR_FOLDERS)
        require(not is_stream, "this is a link to an open stream, such as standard output; give a file name")
        if not place.is_symlink():
            return places
        require(len(places) <= MAX_LINKS, "its links form a loop")
        places.append(_place(place.parent / place.readlink()))


def _place(path: Path) -> Path:
    """The absolute path, with every link followed but for its last name."""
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
