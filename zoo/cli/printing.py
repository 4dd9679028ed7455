"""What the commands print, and what becomes of it on a terminal, in a closed pipe or on a full disk."""

import json
import os
import sys
from pathlib import Path
from typing import TextIO

from refzoo.display.terminal import inert, inert_json

COMPARISON_FAILED = 1
BAD_INPUT = 2


def write(stream: TextIO, text: str) -> bool:
    """Returns False if the reader has closed the pipe. That is no error, so the command keeps its exit status."""
    try:
        print(text, end="", file=stream, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Python flushes the stream again at exit.
        if not isinstance(error, BrokenPipeError):
            raise
        return False
    return True


def print_text(text: str, end: str = "\n") -> bool:
    """A terminal gets control characters escaped, and a pipe or a file gets them unchanged."""
    return write(sys.stdout, (inert(text) if sys.stdout.isatty() else text) + end)


def print_remark(text: str) -> None:
    write(sys.stderr, inert(text) + "\n")


def print_error(message: object) -> None:
    print_remark(f"error: {message}")


def print_warning(message: object) -> None:
    print_remark(f"warning: {message}")


def show(as_json: bool, document: object, text: str | None = None) -> None:
    """Prints a result: as JSON, or as `text`, which by default is the document's own."""
    if as_json:
        print_text(to_json(document))
    else:
        print_text(inert(str(document) if text is None else text))


def show_written(as_json: bool, path: Path) -> None:
    show(as_json, {"path": path}, f"wrote {path}")


def to_json(value: object, indent: int | None = None) -> str:
    # JSON has no NaN or infinity, so they become null.
    finite = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    document = json.dumps(finite, ensure_ascii=False, indent=indent)
    # This turns a lone surrogate into its JSON escape.
    return inert_json(document).encode(errors="backslashreplace").decode()
