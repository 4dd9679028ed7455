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


class StandardStream(io.TextIOBase):
    """Stands in for `sys.stderr`, and writes at once.

    After a write that fails, the rest is dropped, so that the command still ends with its own exit status.
    """

    def __init__(self, stream: TextIO | None) -> None:
        self.stream = stream  # None when nobody reads it

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return "utf-8" if self.stream is None else self.stream.encoding

    def isatty(self) -> bool:
        return self.stream is not None and self.stream.isatty()

    def fileno(self) -> int:
        return super().fileno() if self.stream is None else self.stream.fileno()

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._send(text)
        return len(text)

    def _send(self, text: str) -> None:
        if self.stream is None:
            return
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:
            # Closing drops what could not be written. Python would try it again at exit, and change the status.
            with suppress(OSError):
                self.stream.close()
            self.stream = None
            raise


class StandardOutput(StandardStream):
    """Stands in for `sys.stdout`. A terminal gets inert text, and a pipe or a file gets it as it is.

    A reader that leaves is no error. A full disk is one, since someone wanted what is lost.
    """

    def __init__(self, stream: TextIO | None) -> None:
        super().__init__(stream)
        if isinstance(stream, io.TextIOWrapper):
            # In a pipe, Windows would use its code page.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")

    def write(self, text: str) -> int:
        try:
            with suppress(BrokenPipeError):
                self._send(inert(text) if self.isatty() else text)
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), "standard output") from None
        return len(text)


def reader_has_left() -> bool:
    return isinstance(sys.stdout, StandardOutput) and sys.stdout.stream is None


def print_remark(text: str) -> None:
    print(inert(text), file=sys.stderr)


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
