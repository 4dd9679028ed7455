"""Runs a port on one case."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from refzoo.ops.errors import RefzooError, require

PortFunction = Callable[[Path, Path, Path], int | None]  # It takes the model, the input and the output folder.
GivenPort = str | Sequence[str] | PortFunction
PLACES = ("{model}", "{input}", "{output}")
PLACE = re.compile("|".join(map(re.escape, PLACES)))
UNSUPPORTED = 77
TAIL_BYTES = 600


class Exit(NamedTuple):
    status: int | None  # None if the port had to be stopped
    last_words: str = ""


class Port:
    def __init__(self, given: GivenPort, timeout: float) -> None:
        self.timeout = timeout
        self.function = given if callable(given) else None
        self.words = [] if callable(given) else _words(given)
        self.command = given if isinstance(given, str) else shlex.join(self.words)

    def __call__(self, model: Path, input: Path, output: Path) -> Exit:
        if self.function:
            return self._call(self.function, model, input, output)
        paths = dict(zip(PLACES, (model, input, output), strict=True))
        command = [PLACE.sub(lambda found: str(paths[found[0]].absolute()), word) for word in self.words]
        with tempfile.TemporaryFile() as log:
            return Exit(self._run(command, log), _tail(log))

    def _call(self, function: PortFunction, *paths: Path) -> Exit:
        try:
            status: object = function(*paths)
        except SystemExit as ending:
            status = ending.code
        except Exception as error:  # As with a command, one case's crash must not end the others.
            return Exit(1, f"{type(error).__name__}: {error}"[:TAIL_BYTES])
        if status is None or isinstance(status, int):
            return Exit(status or 0)
        return Exit(1, f"it gave {status!r:.80} in place of a status")

    def _run(self, command: list[str], log: IO[bytes]) -> int | None:
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        except OSError as error:
            raise RefzooError(f"{command[0]}: the port could not be started ({error.strerror})") from None
        try:
            return process.wait(self.timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.poll() is None:
                _stop(process)


def _words(given: str | Sequence[str]) -> list[str]:
    require(isinstance(given, Sequence), f"the port must be a command or a function, not {given!r:.60}")
    try:
        words = shlex.split(given) if isinstance(given, str) else [str(word) for word in given]
    except ValueError as error:
        raise RefzooError(f"the port's command cannot be split into words ({error})") from None
    example = "'my_port {model} {input} {output}'"
    absent = [place for place in PLACES if not any(place in word for word in words)]
    require(PLACES[-1] not in absent, f"the port's command has no {' and no '.join(absent)}; give it as {example}")
    require(shutil.which(words[0]), f"{words[0]}: no such program, or it is not executable")
    return words


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """A port is often a script that has started the real program."""
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    process.kill()
    process.wait()


def _tail(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - TAIL_BYTES))
    lines = log.read(TAIL_BYTES).decode(errors="replace").strip().splitlines()
    return " | ".join(line.strip() for line in lines[-3:])
