"""Ports that write tensors: a command, or a Python function."""

import re
import shlex
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from refzoo.ops.errors import RefzooError, require

from .processes import Processes
from .results import Verdict
from .stored_suite import Case

PortFunction = Callable[[Path, Path, Path], int | None]  # It takes the model, the input and the output folder.
GivenCommand = str | Sequence[str]
UNSUPPORTED = 77
TIMEOUT = 600  # seconds
TAIL_BYTES = 600


class Job(NamedTuple):
    case: Case
    model: Path
    input: Path
    output: Path  # an empty folder


class Outcome(NamedTuple):
    verdict: Verdict | None = None  # None if the port's output is there to be judged
    printed: bytes = b""
    fed: Sequence[Sequence[int]] = ()  # each request's step ids, where the port chose its own


class Command:
    """It is split into words before anything is filled in, so a path stays one word whatever it holds."""

    def __init__(self, given: GivenCommand, needed: Sequence[str], example: str) -> None:
        require(isinstance(given, Sequence), f"the port must be a command, such as {example!r}, not {given!r:.60}")
        try:
            self.words = shlex.split(given) if isinstance(given, str) else [str(word) for word in given]
        except ValueError as error:
            raise RefzooError(f"the port's command cannot be split into words ({error})") from None
        self.text = given if isinstance(given, str) else shlex.join(self.words)
        for place in needed:
            has_place = any(place in word for word in self.words)
            require(has_place, f"the port's command has no {place}; give it as {example!r}")
        require(shutil.which(self.words[0]), f"{self.words[0]}: no such program, or it is not executable")

    def filled(self, values: Mapping[str, object]) -> list[str]:
        place = re.compile("|".join(map(re.escape, values)))
        return [place.sub(lambda found: str(values[found[0]]), word) for word in self.words]


class Port(ABC):
    command: Command | None = None
    flag = "--run"
    stays_loaded = False  # whether it takes all of a model's cases at once

    def obstacle(self, case: Case, root: Path) -> str | None:
        """Why this kind of port cannot run the case."""
        return None

    @abstractmethod
    def run(self, jobs: Sequence[Job], processes: Processes) -> Iterator[Outcome]: ...


class FunctionPort(Port):
    def __init__(self, function: PortFunction) -> None:
        self.function = function

    def run(self, jobs: Sequence[Job], processes: Processes) -> Iterator[Outcome]:
        return (Outcome(self._call(job)) for job in jobs)

    def _call(self, job: Job) -> Verdict | None:
        try:
            status: object = self.function(job.model, job.input, job.output)
        except SystemExit as ending:
            status = ending.code
        except Exception as error:  # As with a command, one case's crash must not end the others.
            return _of_status(1, f"{type(error).__name__}: {error}"[:TAIL_BYTES])
        if status is None or isinstance(status, int):
            return _of_status(status or 0, "")
        return _of_status(1, f"it gave {status!r:.80} in place of a status")


class CommandPort(Port):
    command: Command

    def __init__(self, given: GivenCommand, timeout: float) -> None:
        self.command = Command(given, ["{output}"], "my_port {model} {input} {output}")
        self.timeout = timeout

    def run(self, jobs: Sequence[Job], processes: Processes) -> Iterator[Outcome]:
        for job in jobs:
            paths = {"{model}": job.model.absolute(), "{input}": job.input.absolute(), "{output}": job.output}
            with processes.running(self.command.filled(paths)) as process:
                status = process.wait(self.timeout)
            printed = bytes(process.printed)
            if status is None:
                yield Outcome(failure(f"the port was stopped after {self.timeout:g} s", last_words(printed)), printed)
            else:
                yield Outcome(_of_status(status, last_words(printed)), printed)


def _of_status(status: int, words: str) -> Verdict | None:
    if status == UNSUPPORTED:
        return Verdict("skipped", "the port does not support the case")
    return failure(f"the port {ending_of(status)}", words) if status else None


def ending_of(status: int) -> str:
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"


def failure(what: str, words: str) -> Verdict:
    return Verdict("failed", f"{what}: {words}" if words else what)


def last_words(printed: bytes) -> str:
    lines = printed[-TAIL_BYTES:].decode(errors="replace").strip().splitlines()
    return " | ".join(line.strip() for line in lines[-3:])
