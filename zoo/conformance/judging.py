"""Judges what a port wrote for one case."""

import math
import re
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from refzoo.goldens.candidates.ids import port_ids
from refzoo.goldens.candidates.reading import Candidate, array_files, read_arrays
from refzoo.goldens.comparing import Comparing, Terms
from refzoo.goldens.diagnose.wrong_tokens import unseen_tokens_cause
from refzoo.goldens.judge.blind_spots import blind_spot
from refzoo.goldens.judge.report import Comparison
from refzoo.goldens.judge.scope import Tolerance, tolerances
from refzoo.goldens.judge.verdicts import first_wrong, ids_failure
from refzoo.goldens.record.arrays import SPARE_BYTES
from refzoo.goldens.record.golden_file import denser_golden
from refzoo.goldens.record.keys import Trait, has_trait, some_names, split_key
from refzoo.goldens.record.stored_golden import Golden, read_golden
from refzoo.model import AnyModel
from refzoo.ops.errors import RefzooError, require

from .results import Verdict
from .serving_causes import serving_cause
from .stored_suite import Case, Requests, read_requests

OWN_IDS = "tokenized_ids"  # It is not `prompt_ids`, under which a port may save the ids that it was fed.
REQUEST = re.compile(r"request\.(\d{1,9})\.")
# A broken port fails most cases for one reason, so only so many causes are sought: in all, and for one module.
MOST_SEARCHES = 6
SEARCHES_FOR_A_MODULE = 2
MOST_BYTES_A_VALUE = 128  # of a golden. A port may save many inner tensors that a long case's golden lacks.


class _Judged(NamedTuple):
    comparing: Comparing
    report: Comparison


@dataclass
class CaseJudge:
    root: Path
    terms: Terms
    tolerance: Tolerance | None
    explain: bool
    searches: Counter[str] = field(default_factory=Counter)
    ignored: dict[str, str | None] = field(default_factory=dict)  # the port's names and files, with what may be meant

    def verdict(self, case: Case, output: Path, fed: Sequence[Sequence[int]] = ()) -> Verdict:
        """`fed` has each request's step ids, if the port chose its own."""
        goldens = [read_golden(self.root / path) for path in case.goldens]
        requests = read_requests(self.root / case.input)
        prompts = [history.ids[: history.prompt] for history in requests.histories]
        require(len(goldens) in (0, len(prompts)), f"{self.root / case.input}: its requests are not its goldens'")
        try:
            tensors = _read_output(output, sum(golden.values for golden in goldens))
        except RefzooError as error:
            return Verdict("failed", f"its output cannot be read: {str(error).replace(f'{output}/', '')}")
        self.ignored |= dict.fromkeys(sorted(path.name for path in set(output.iterdir()) - set(array_files(output))))
        by_request = _by_request(tensors, len(prompts))
        if not goldens:
            return _of_ids(by_request, prompts)

        model = goldens[0].open_model(None)
        if fed:
            goldens = [golden.with_step_ids(ids) for golden, ids in zip(goldens, fed, strict=True)]
        passes: list[Verdict] = []
        requests = _as_run(requests, goldens)
        for number, (golden, own) in enumerate(zip(goldens, by_request, strict=True)):
            try:
                is_proved = any(earlier.status == "passed" for earlier in passes)
                verdict = self._of_request(golden, own, model, requests, number, is_proved)
            except RefzooError as error:
                verdict = Verdict("failed", f"its output cannot be judged: {error}")
            if verdict.status == "failed":
                return _in_request(verdict, number)
            passes.append(verdict)
        passed = [verdict for verdict in passes if verdict.status == "passed"]
        return max(passed or passes, key=lambda verdict: _share_of_limit(verdict.error, verdict.limit))

    def _of_request(
        self,
        golden: Golden,
        tensors: dict[str, Tensor],
        model: AnyModel,
        requests: Requests,
        number: int,
        is_proved: bool,
    ) -> Verdict:
        """A case `is_proved` once one of its requests has passed limits that could have failed it."""
        earlier_ids = [token for history in requests.histories[:number] for token in history.ids]
        try:
            judged = self._judged(golden, tensors, model, earlier_ids)
        except RefzooError as error:
            verdict = Verdict("failed", f"its output cannot be judged: {error}")
            return self._with_extra_tokens(verdict, golden, tensors, model, earlier_ids) if self.explain else verdict
        report = judged.report
        self._note_ignored(report, model)
        replay = judged.comparing.judge.replay
        if report.passed:
            assert replay is not None
            report["weakness"] = None if is_proved else blind_spot(replay)
            return _with_figures(Verdict("weak" if report.weakness else "passed", report.headline()), report)
        wants_cause = self.explain and first_wrong(report.tensors) is not None
        in_serving = cache(lambda: serving_cause(replay, requests, number) if replay else None)
        # These rules are quick and need no quota. Where a request runs alone, a module is the likelier cause.
        if wants_cause and not requests.is_plain and (cause := in_serving()):
            report["likely_cause"] = cause
            wants_cause = False
        is_searched = wants_cause and self._may_search(report)
        # With only logits, any module could be the cause, and that search takes far longer.
        has_only_logits = all(has_trait(line["name"], Trait.LOGITS) for line in report.tensors)
        if is_searched and has_only_logits and (cause := in_serving()):
            report["likely_cause"] = cause
        elif is_searched:
            with tempfile.TemporaryDirectory() as scratch:
                if denser := denser_golden(golden, model, report.not_in_golden, Path(scratch) / "golden"):
                    judged = self._judged(denser, tensors, model, earlier_ids)
                judged.comparing.explain(judged.report, in_serving)
        report = judged.report
        summary = report.failure()
        if report.missing and first_wrong(report.tensors):
            summary += f"; {some_names('required, and missing', report.missing)}"
        unsearched = wants_cause and not is_searched
        verdict = Verdict("failed", summary, report.first_failure, report.likely_cause, unsearched=unsearched)
        return _with_figures(verdict, report)

    def _with_extra_tokens(
        self, failed: Verdict, golden: Golden, tensors: dict[str, Tensor], model: AnyModel, earlier_ids: list[int]
    ) -> Verdict:
        """Adds the cause, if tokens before the prompt explain the port's last rows. The case fails either way."""
        tokens = len(golden.about.inputs.passes()[""].ids)
        last_rows = {key: values[-tokens:] for key, values in tensors.items() if values.ndim > 1}
        with suppress(RefzooError):
            comparing, report = self._judged(golden, last_rows, model, earlier_ids)
            replay = comparing.judge.replay
            if replay and (cause := unseen_tokens_cause(replay, comparing.finding.lines, earlier_ids)):
                return failed._replace(first_failure=report.first_failure, likely_cause=cause)
        return failed

    def _note_ignored(self, report: Comparison, model: AnyModel) -> None:
        """A long case's golden lacks a port's inner tensors, which is no fault of the port."""
        modules = dict(model.module.named_modules())
        for name in report.not_in_golden:
            if split_key(name)[1] not in modules:
                self.ignored.setdefault(name, report.near_names.get(name))

    def _judged(self, golden: Golden, tensors: dict[str, Tensor], model: AnyModel, earlier_ids: list[int]) -> _Judged:
        order = golden.about.order
        terms = replace(
            self.terms,
            required=[key for key in order if split_key(key)[1] == golden.about.run_class.logits_path],
            tolerances=tolerances(self.tolerance, order, must_match=False),
            earlier_ids=list(earlier_ids),
        )
        comparing = Comparing(golden, Candidate(tensors), terms, lambda: model, must_open=True)
        return _Judged(comparing, comparing.verdict())

    def _may_search(self, report: Comparison) -> bool:
        _, path = split_key(report.first_failure or "")
        is_new = self.searches[path] < SEARCHES_FOR_A_MODULE and self.searches.total() < MOST_SEARCHES
        if is_new:
            self.searches[path] += 1
        return is_new


def _with_figures(verdict: Verdict, report: Comparison) -> Verdict:
    """JSON has no infinity, so a tensor with a wrong shape or a NaN gives no error."""
    lines = [line for line in report.tensors if "fault" not in line and math.isfinite(line["error"] or 0)]
    if not lines or len(lines) < len(report.tensors):
        return verdict
    worst = max(lines, key=lambda line: _share_of_limit(line["error"], line["limit"]))
    return verdict._replace(error=worst["error"], limit=worst["limit"])


def _share_of_limit(error: float | None, limit: float | None) -> float:
    return error / limit if error and limit else 0.0


def _as_run(requests: Requests, goldens: list[Golden]) -> Requests:
    """The goldens have the tokens that were fed, which a server chooses itself."""
    histories = [
        history._replace(ids=[token for one in golden.about.inputs.passes().values() for token in one.ids])
        for history, golden in zip(requests.histories, goldens, strict=True)
    ]
    return requests._replace(histories=histories)


def _read_output(output: Path, expected_values: int) -> dict[str, Tensor]:
    files = array_files(output)
    size = sum(file.stat().st_size for file in files)
    cause = f"it has {size:,} bytes, which is far more than the golden's tensors"
    require(size <= MOST_BYTES_A_VALUE * expected_values + SPARE_BYTES, f"{cause}; check their sizes")
    return read_arrays(files, expected_values)


def _by_request(tensors: Mapping[str, Tensor], count: int) -> list[dict[str, Tensor]]:
    """A key that names no request of the case stays with the first, whose report lists it as ignored."""
    parts: list[dict[str, Tensor]] = [{} for _ in range(count)]
    for key, values in tensors.items():
        found = REQUEST.match(key)
        if found and 0 < int(found[1]) < count:
            parts[int(found[1])][key[found.end() :]] = values
        else:
            parts[0][key] = values
    return parts


def _in_request(verdict: Verdict, number: int) -> Verdict:
    if not number:
        return verdict
    prefix = f"request.{number}."
    summary = f"in request {number}, whose keys start with {prefix}, {verdict.summary}"
    return verdict._replace(summary=summary, first_failure=verdict.first_failure and prefix + verdict.first_failure)


def _of_ids(by_request: list[dict[str, Tensor]], prompts: list[list[int]]) -> Verdict:
    try:
        saved = [port_ids(tensors, [OWN_IDS]) for tensors in by_request]
    except RefzooError as error:
        return Verdict("failed", str(error))
    if not any(saved):
        return Verdict("skipped", f"the port saves no {OWN_IDS}")
    for number, (by_key, ours) in enumerate(zip(saved, prompts, strict=True)):
        key, theirs = next(iter(by_key.items()), (OWN_IDS, []))
        if theirs != ours:
            cause = f"The tokens differ: {ids_failure(key, theirs, ours)['fault']}."
            return _in_request(Verdict("failed", f"first wrong at {key}", key, cause), number)
    return Verdict("passed", f"PASSED: the ids of {len(prompts)} prompts are right")
