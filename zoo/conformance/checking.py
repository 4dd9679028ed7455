"""Runs a port over a suite."""

import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

from refzoo.arguments import require_count, require_number
from refzoo.goldens.candidates.reading import array_files
from refzoo.goldens.comparing import Terms
from refzoo.goldens.judge.scope import Tolerance, tolerances
from refzoo.goldens.record.arithmetic import parse_arithmetic, parse_cache_type
from refzoo.goldens.record.stored_golden import read_golden
from refzoo.loaders.containers.atomic import replacing_folder
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.loaders.dtypes import DType
from refzoo.loaders.progress import progress
from refzoo.ops.errors import RefzooError, require
from refzoo.patterns import Patterns

from .judging import CaseJudge
from .models import FORMATS
from .ports import TIMEOUT, CommandPort, FunctionPort, GivenCommand, Job, Outcome, Port, PortFunction
from .processes import exiting_on_signals
from .repeating import repeating, without_folders
from .results import CaseResult, Results, Verdict, require_junit_target, write_junit
from .scheduling import run_jobs
from .selection import listed_in, matching
from .serving import ServerPort
from .stored_suite import FEATURES, Case, Suite, read_suite

LOG = "port.log"
LARGEST_KEPT = 2**28  # bytes of one file


def check(
    suite: Source,
    run: GivenCommand | PortFunction | None = None,
    format: str = "gguf",
    only: Patterns | None = None,
    junit: Source | None = None,
    *,
    serve: GivenCommand | None = None,
    skip: Patterns | None = None,
    known_failures: Source | None = None,
    features: str | Sequence[str] = (),
    jobs: int = 1,
    arithmetic: DType | None = None,
    cache_type: DType | None = None,
    tolerance: Tolerance | None = None,
    explain: bool = True,
    timeout: float = TIMEOUT,
    keep: Source | None = None,
) -> Results:
    """`run` is a command, as 'my_port {model} {input} {output}', or a function of those three paths. `serve`, in its
    place, is a command that starts an OpenAI-style server, as 'llama-server -m {model} --port {port}'.

    `only` and `skip` select cases by name, and the file `known_failures` names those that may fail. `features` says
    what more the port can do, such as "rollback". `jobs` cases, or servers, run at a time. `timeout` is a command's
    seconds for one case, and `keep` is a folder for the outputs of those that fail. The rest is as in `compare`.
    """
    stored = read_suite(suite)
    format = str(format).lower()
    require(format in FORMATS, f"the format must be {' or '.join(FORMATS)}, not {format!r}")
    port = _port(run, serve, require_number("timeout", timeout))
    workers = require_count("jobs", jobs)
    declared = _features(features)
    chosen = matching(stored.cases, "*" if only is None else only)
    cases = [case for case in stored.cases if case.name in chosen]
    skipped = matching(stored.cases, skip) if skip else set()
    known = set() if known_failures is None else listed_in(known_failures, stored.cases)
    _require_files(stored, cases, format)
    _require_matches(stored, tolerance)
    report_path = None if junit is None else user_path(junit)
    if report_path:
        require_junit_target(report_path)
    kept = None if keep is None else user_path(keep)
    require(not (kept and kept.is_file()), f"{kept}: this is a file; keep takes a folder")
    if serve is not None and arithmetic is None:  # A reply does not show how the server rounds.
        arithmetic = "ggml" if format == "gguf" else "bfloat16"
    terms = Terms(
        arithmetic=None if arithmetic is None else parse_arithmetic(arithmetic), cache=parse_cache_type(cache_type)
    )
    judge = CaseJudge(stored.root, terms, tolerance, explain)

    def result(case: Case, verdict: Verdict, seconds: float = 0.0) -> CaseResult:
        return CaseResult(
            name=case.name,
            purpose=case.purpose,
            status=verdict.status,
            summary=without_folders(verdict.summary, stored.root),
            first_failure=verdict.first_failure,
            likely_cause=verdict.likely_cause,
            error=verdict.error,
            limit=verdict.limit,
            weak=verdict.status == "weak",
            known_failure=case.name in known,
            unsearched=verdict.unsearched,
            repeat=repeating(case.name, port, format, declared, timeout, judge),
            seconds=seconds,
        )

    listed = {}
    for case in cases:
        reason = "--skip matches it" if case.name in skipped else _obstacle(case, stored, port, format, declared)
        if reason:
            listed[case.name] = result(case, Verdict("skipped", reason))
    with exiting_on_signals() if port.command else nullcontext(), tempfile.TemporaryDirectory(prefix="refzoo-") as top:
        work = [
            Job(case, stored.root / case.models[format], stored.root / case.input, Path(top) / f"{number}-output")
            for number, case in enumerate(cases)
            if case.name not in listed
        ]
        with closing(run_jobs(port, work, workers)) as finished:
            for job, outcome, seconds in progress("Checking", "cases", finished, total=len(work)):
                started = time.monotonic()
                # The searches for causes are few, so none is spent on a known failure.
                verdict = _verdict(job, outcome, replace(judge, explain=False) if job.case.name in known else judge)
                if kept and verdict.status == "failed":
                    _keep(job, outcome, kept)
                shutil.rmtree(job.output, ignore_errors=True)
                listed[job.case.name] = result(job.case, verdict, seconds + time.monotonic() - started)
    results = Results.of([listed[case.name] for case in cases], judge.ignored)
    if report_path:
        write_junit(results, report_path)
    return results


def _port(run: GivenCommand | PortFunction | None, serve: GivenCommand | None, timeout: float) -> Port:
    if serve is not None and run is None:
        return ServerPort(serve, timeout)
    if run is not None and serve is None:
        return FunctionPort(run) if callable(run) else CommandPort(run, timeout)
    raise RefzooError("give either --run, a command for one case, or --serve, a command that starts a server")


def _features(given: str | Sequence[str]) -> list[str]:
    require(isinstance(given, Sequence), f"features must be a name or a list of names, not {given!r:.60}")
    features = [given] if isinstance(given, str) else list(given)
    for feature in features:
        require(feature in FEATURES, f"there is no feature {feature!r:.60}; the features are: {', '.join(FEATURES)}")
    return features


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


def _obstacle(case: Case, suite: Suite, port: Port, format: str, features: Sequence[str]) -> str | None:
    """Why the case is skipped."""
    if format not in case.models:
        return f"the model is only there for --format {' or '.join(case.models)}"
    if reason := port.obstacle(case, suite.root):
        return reason
    lacking = [feature for feature in case.features if feature not in features]
    return f"it needs --features {lacking[0]}" if lacking else None


def _verdict(job: Job, outcome: Outcome, judge: CaseJudge) -> Verdict:
    if outcome.verdict:
        return outcome.verdict._replace(summary=outcome.verdict.summary.replace(str(job.output), "{output}"))
    if not job.output.is_dir():
        return Verdict("failed", "the port left no folder at {output}; write the tensors into that folder")
    return judge.verdict(job.case, job.output, outcome.fed)


def _keep(job: Job, outcome: Outcome, kept: Path) -> None:
    with replacing_folder(kept / job.case.name, stale=("*.npy", "*.bin", LOG)) as folder:
        for file in array_files(job.output) if job.output.is_dir() else ():
            if file.stat().st_size < LARGEST_KEPT:
                shutil.copyfile(file, folder / file.name)
        if outcome.printed:
            (folder / LOG).write_bytes(outcome.printed)
