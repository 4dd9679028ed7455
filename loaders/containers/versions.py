"""Tells whether a file is still the one that was read."""

import io
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

CHANGED = "the file was replaced or changed after it was opened; load it again once nothing writes to it"


class Version(NamedTuple):
    """A rename over a file gives its name another inode, and a write in place moves its times."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # A copy can put the other time back, but not this one.

    @classmethod
    def of(cls, status: os.stat_result) -> "Version":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def version_of(file: BinaryIO) -> Version | None:
    """The version of an open file. A stream from the hub or from memory has none."""
    try:
        return Version.of(os.fstat(file.fileno()))
    except io.UnsupportedOperation:
        return None


def version_at(path: Path) -> Version | None:
    """The version of the file that now has this name, if there is one."""
    try:
        with path.open("rb") as file:  # A network file system refreshes what it knows of a file when it is opened.
            return version_of(file)
    except OSError:
        return None
