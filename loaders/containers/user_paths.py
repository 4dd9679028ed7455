"""Checks on a path that a user gives, to be made before any long work."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from refzoo.ops.errors import RefzooError, blame, require

from .destinations import file_destination


def user_path(given: str | os.PathLike[str]) -> Path:
    """The path with `~` expanded. It need not exist, but one that is too long or that loops is refused."""
    require(isinstance(given, str | os.PathLike), f"expected a path, not {given!r}")
    try:
        path = Path(os.path.expanduser(given))
        with blame(path), suppress(FileNotFoundError):
            path.stat()
    except ValueError:
        raise RefzooError(f"{os.fspath(given)!r}: a path cannot hold a NUL or half of a character") from None
    return path


def require_replaceable(path: Path, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """Lets a writer go on if `path` is free, empty, or a file of the `kind` that it writes, such as "a golden".

    `is_of_kind` may raise a `RefzooError` in place of saying no, as a reader does with another's file.
    """
    destination = file_destination(path)
    with blame(path):
        folder = next(parent for parent in destination.parents if parent.exists())
        require(os.access(folder, os.W_OK), f"cannot write in {folder}")
        if not path.exists() or path.stat().st_size == 0:
            return
        with suppress(RefzooError):
            if is_of_kind(path):
                return
        raise RefzooError(f"this file is not {kind}, so it is not overwritten; choose another name, or delete it first")
