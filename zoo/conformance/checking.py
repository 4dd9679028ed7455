"""Runs a port over a suite."""

import difflib
import shlex
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from refzoo.loaders.containers.atomic import replacing_folder
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.loaders.dtypes import DType
from refzoo.loaders.progress import progress
from refzoo.ops.errors import RefzooError, require

from ..arguments import require_number
from ..goldens.arithmetic import parse_arithmetic, parse_cache_type
from ..goldens.candidates import array_files
from ..goldens.comparing import Terms
from ..goldens.demands import Tolerance, tolerances
from ..goldens.stored_golden import read_golden
from ..hooks import Patterns, flattened
from .judging import CaseJudge
from .models import FORMATS
from .ports import UNSUPPORTED, Exit, GivenPort, Port
from .results import CaseResult, Results, Verdict, require_junit_target, write_junit
from .stored_suite import Case, Suite, read_suite


def check(
    suite: Source,
    run: GivenPort,
    format: str = "gguf",
    only: Patterns | None = None,
    junit: Source | None = None,
    *,
    arithmetic: DType | None = None,
    cache_type: DType | None = None,
    tolerance: Tolerance | None = None,
    explain: bool = True,
    timeout: float = 600,
    keep: Source | None = None,
) -> Results:
    """`run` is a command, as 'my_port {model} {input} {output}', or a function of those three paths.

    `only` selects cases by name, and `keep` is a folder for the outputs of those that fail. `timeout` is a command's
    seconds for one case. The other options are those of `compare`.
    """
    stored = read_suite(suite)
    format = str(format).lower()
    require(format in FORMATS, f"the format must be {' or '.join(FORMATS)}, not {format!r}")
    port = Port(run, require_number("timeout", timeout))
    cases = _selected(stored.cases, only)
    _require_files(stored, cases, format)
    _require_matches(stored, tolerance)
    report_path = None if junit is None else user_path(junit)
    if report_path:
        require_junit_target(report_path)
    kept = None if keep is None else user_path(keep)
    require(not (kept and kept.is_file()), f"{kept}: this is a file; keep takes a folder")
    terms = Terms(
        arithmetic=None if arithmetic is None else parse_arithmetic(arithmetic), cache=parse_cache_type(cache_type)
    )
    judge = CaseJudge(stored.root, terms, tolerance, explain)
    command = _repeating(stored.root, port, format, terms, tolerance)

    listed = []
    for case in progress("Checking", "cases", cases):
        started = time.monotonic()
        verdict = _verdict(case, port, format, judge, kept)
        listed.append(
            CaseResult(
                name=case.name,
                purpose=case.purpose,
                status=verdict.status,
                summary=verdict.summary,
                first_failure=verdict.first_failure,
                likely_cause=verdict.likely_cause,
                weak=verdict.is_weak,
                repeat=shlex.join([*command, "--only", case.name]) if port.command else f"only={case.name!r}",
                seconds=time.monotonic() - started,
            )
        )
    results = Results.of(listed, judge.ignored)
    if report_path:
        write_junit(results, report_path)
    return results


def _selected(cases: Sequence[Case], patterns: Patterns | None) -> list[Case]:
    """A pattern matches a whole name, or the part before or after its slash."""
    if patterns is None:
        return list(cases)
    chosen: set[str] = set()
    for pattern in flattened([patterns]):
        matches = {case.name for case in cases if any(fnmatchcase(name, pattern) for name in _spellings(case))}
        if not matches:
            close = difflib.get_close_matches(pattern, {name for case in cases for name in _spellings(case)}, n=3)
            hint = f"; close to it: {', '.join(close)}" if close else ""
            raise RefzooError(f"the pattern {pattern!r} matches no case{hint}")
        chosen |= matches
    return [case for case in cases if case.name in chosen]


def _spellings(case: Case) -> list[str]:
    return [case.name, *case.name.split("/")]


def _require_files(suite: Suite, cases: Sequence[Case], format: str) -> None:
    for case in cases:
        for name in (case.input, *case.goldens, case.models.get(format, case.input)):
            require((suite.root / name).exists(), f"{suite.root / name}: it is missing; write the suite again")


def _require_matches(suite: Suite, tolerance: Tolerance | None) -> None:
    """A pattern need not match in every case, but it must in some."""
    if tolerance is not None:
        goldens = (read_golden(suite.root / path) for case in suite.cases for path in case.goldens)
        keys = {key for golden in goldens for key in golden.about.order}
        tolerances(tolerance, sorted(keys))


def _repeating(root: Path, port: Port, format: str, terms: Terms, tolerance: Tolerance | None) -> list[str]:
    words = ["refzoo", "check", str(root), "--run", port.command]
    if format != FORMATS[0]:
        words += ["--format", format]
    if terms.arithmetic:
        words += ["--arithmetic", terms.arithmetic.name]
    if terms.cache:
        words += ["--cache-type", terms.cache.name]
    if tolerance is not None:
        for pattern, limit in tolerance.items() if isinstance(tolerance, Mapping) else [("**", tolerance)]:
            words += ["--tolerance", f"{pattern}={limit}"]
    return words


def _verdict(case: Case, port: Port, format: str, judge: CaseJudge, kept: Path | None) -> Verdict:
    if format not in case.models:
        return Verdict("skipped", f"the model is only there for --format {' or '.join(case.models)}")
    with tempfile.TemporaryDirectory(prefix="refzoo-") as scratch:
        output = Path(scratch) / "output"
        output.mkdir()
        ending = port(judge.root / case.models[format], judge.root / case.input, output)
        output.mkdir(exist_ok=True)
        verdict = judge.verdict(case, output) if ending.status == 0 else _of_exit(ending, port.timeout)
        if kept and verdict.status == "failed":
            with replacing_folder(kept / case.name, stale=("*.npy", "*.bin")) as folder:
                for file in array_files(output):
                    shutil.copyfile(file, folder / file.name)
    return verdict


def _of_exit(ending: Exit, timeout: float) -> Verdict:
    if ending.status == UNSUPPORTED:
        return Verdict("skipped", "the port does not support the case")
    if ending.status is None:
        what = f"was stopped after {timeout:g} s"
    else:
        what = f"was ended by signal {-ending.status}" if ending.status < 0 else f"exited with status {ending.status}"
    return Verdict("failed", f"the port {what}: {ending.last_words}" if ending.last_words else f"the port {what}")
