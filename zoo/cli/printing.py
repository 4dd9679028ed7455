"""What the commands print, and what becomes of it on a terminal, in a closed pipe or on a full disk."""

import io
import json
import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from ..terminal import inert, inert_json

COMPARISON_FAILED = 1
BAD_INPUT = 2


class StandardOutput(io.TextIOBase):
    """Stands in for `sys.stdout`, and writes at once. A terminal gets inert text; a pipe or a file gets it as it is.

    Once the reader of a pipe has left, the rest is dropped, so that the command ends with its own exit status.
    """

    encoding = "utf-8"

    def __init__(self, stream: TextIO | None) -> None:
        self.stream = stream  # None when nobody reads it
        if isinstance(stream, io.TextIOWrapper):
            # In a pipe, Windows would use its code page.
            stream.reconfigure(encoding=self.encoding, errors="backslashreplace")

    def isatty(self) -> bool:
        return self.stream is not None and self.stream.isatty()

    def fileno(self) -> int:
        return super().fileno() if self.stream is None else self.stream.fileno()

    def write(self, text: str) -> int:
        if self.stream is not None:
            try:
                self.stream.write(inert(text) if self.isatty() else text)
                self.stream.flush()
            except OSError as error:
                _abandon(self.stream)
                self.stream = None
                if not isinstance(error, BrokenPipeError):
                    raise OSError(error.errno, error.strerror, "standard output") from None
        return len(text)


def _abandon(stream: TextIO) -> None:
    """Closing drops what could not be written. Otherwise Python would try again at exit, and change the status."""
    with suppress(OSError):
        stream.close()


def reader_has_left() -> bool:
    return isinstance(sys.stdout, StandardOutput) and sys.stdout.stream is None


def print_remark(text: str) -> None:
    """Prints on standard error. Where that fails there is nobody left to tell."""
    if sys.stderr is None:
        return
    try:
        print(inert(text), file=sys.stderr, flush=True)
    except OSError:
        _abandon(sys.stderr)
        sys.stderr = io.StringIO()


def print_error(message: object) -> None:
    print_remark(f"error: {message}")


def print_warning(message: object) -> None:
    print_remark(f"warning: {message}")


def show(as_json: bool, document: object, text: str | None = None) -> None:
    """Prints a result: as JSON, or as `text`, which by default is the document's own."""
    if as_json:
        print(to_json(document))
    else:
        print(inert(str(document) if text is None else text))


def show_written(as_json: bool, path: Path) -> None:
    show(as_json, {"path": path}, f"wrote {path}")


def to_json(value: object, indent: int | None = None) -> str:
    document = json.dumps(_finite(value), ensure_ascii=False, indent=indent, default=str)
    # This turns a lone surrogate into its JSON escape.
    return inert_json(document).encode(errors="backslashreplace").decode()


def _finite(value: object) -> object:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
