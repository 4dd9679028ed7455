"""How a file that may be shared names a model: by a hub id, or by a path from itself that has no user's folder."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

HOMES = ("home", "Users")


def portable_source(source: str, file: Path) -> str:
    """`source` as `file` is to hold it. A path through a home folder becomes a bare name, which the cache resolves."""
    if not os.path.isabs(source):
        return source
    model = Path(os.path.realpath(os.path.dirname(source)), os.path.basename(source))
    folders = Path(os.path.realpath(file)).parents
    for steps, shared in enumerate(folders[:-1]):  # A path that passes the root is as good as absolute.
        if model.is_relative_to(shared):
            down = model.relative_to(shared)
            if {*HOMES, Path.home().name}.isdisjoint(down.parts) and shared.name not in HOMES:
                return ("../" * steps or "./") + down.as_posix()
    note = _note(file, model.name)
    with suppress(OSError):  # Without the note, the user is asked where the model is.
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_bytes(os.fsencode(model))
    return f"./{model.name}"


def located_source(source: str, file: Path) -> str:
    """The reverse of `portable_source`."""
    if not source.startswith(("./", "../")):
        return source
    path = os.path.normpath(Path(os.path.realpath(file)).parent / source)
    note = _note(file, Path(source).name)
    return os.fsdecode(note.read_bytes()) if os.path.isfile(note) and not os.path.exists(path) else path


def _note(file: Path, model_name: str) -> Path:
    name = hashlib.sha256(os.fsencode(Path(os.path.realpath(file), model_name))).hexdigest()
    return cache_folder() / "sources" / name


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("REFZOO_CACHE_DIR") or Path(caches, "refzoo"))
