"""The command that repeats a case. Reports get shared, so it names paths from the working folder."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from refzoo.goldens.judge.scope import by_pattern

from .judging import CaseJudge
from .models import FORMATS
from .ports import TIMEOUT, Command, Port


def repeating(name: str, port: Port, format: str, features: Sequence[str], timeout: float, judge: CaseJudge) -> str:
    if port.command is None:
        return f"only={name!r}"
    words = ["refzoo", "check", _relative(str(judge.root)), port.flag, _relative_command(port.command)]
    if format != FORMATS[0]:
        words += ["--format", format]
    for feature in features:
        words += ["--features", feature]
    if timeout != TIMEOUT:
        words += ["--timeout", str(timeout)]
    if judge.terms.arithmetic:
        words += ["--arithmetic", judge.terms.arithmetic.name]
    if judge.terms.cache:
        words += ["--cache-type", judge.terms.cache.name]
    for pattern, limit in by_pattern(judge.tolerance).items():
        words += ["--tolerance", f"{pattern}={limit}"]
    return shlex.join([*words, "--only", name])


def _relative(word: str) -> str:
    """An absolute path as seen from the working folder, unless the two share only the root."""
    here = Path.cwd()
    if not os.path.isabs(word) or not any(Path(word).is_relative_to(folder) for folder in (here, *here.parents)[:-1]):
        return word
    relative = os.path.relpath(word)
    return relative if relative.split(os.sep)[0] in (os.curdir, os.pardir) else os.path.join(os.curdir, relative)


def _relative_command(command: Command) -> str:
    words = [_relative(word) for word in command.words]
    return command.text if words == command.words else shlex.join(words)


def without_folders(summary: str, root: Path) -> str:
    """A port is given absolute paths, and its error messages repeat them."""
    for folder in (str(root.absolute()), os.getcwd()):
        summary = summary.replace(folder + os.sep, _relative(folder) + os.sep)
    return summary
