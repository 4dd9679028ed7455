"""A run's log: a line of JSON for each step."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NotRequired, TypedDict

from refzoo.loaders.containers.atomic import replacing_file
from refzoo.loaders.containers.json_files import parse_json
from refzoo.ops.errors import blame

LINE_START = b'{"step": '
MAX_LINE_BYTES = 1000


class LogLine(TypedDict):
    """Steps and epochs count from 1 here."""

    step: int
    epoch: int
    loss: float  # the task's own
    lr: float
    grad_norm: float | None  # None where fp16 overflowed
    balance_loss: NotRequired[float]  # of a model with experts, before its coefficient
    eval_loss: NotRequired[float]  # after the step, where it was validated
    eval_accuracy: NotRequired[float]


def start_log(path: Path, lines: Iterable[LogLine]) -> None:
    """Replaces an earlier log with the steps that were taken so far."""
    with replacing_file(path) as file:
        file.write_text("".join(map(_as_text, lines)))


def extend_log(path: Path, line: LogLine) -> None:
    with blame(path), path.open("a") as file:
        file.write(_as_text(line))


def _as_text(line: LogLine) -> str:
    return json.dumps(line) + "\n"


def is_log(path: Path) -> bool:
    """Whether each line is a step's. A full disk or a kill may have cut the last one short."""
    with path.open("rb") as file:
        while line := file.readline(MAX_LINE_BYTES):
            is_cut_short = len(line) < MAX_LINE_BYTES and not line.endswith((b"\n", b"}"))
            if is_cut_short:
                return LINE_START.startswith(line[: len(LINE_START)])
            fields = parse_json(line)
            if not isinstance(fields, dict) or fields.keys() - LogLine.__optional_keys__ != LogLine.__required_keys__:
                return False
    return True
