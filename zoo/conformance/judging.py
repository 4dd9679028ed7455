"""Judges what a port wrote for one case."""

import re
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from refzoo.loaders.containers.json_files import read_json
from refzoo.loaders.containers.settings import Settings
from refzoo.ops.errors import RefzooError, blame, require

from ..goldens.candidates import Candidate, array_files, read_arrays
from ..goldens.comparing import Comparing, Terms
from ..goldens.demands import Tolerance, tolerances
from ..goldens.golden_file import denser_golden
from ..goldens.inputs import ID_LIMIT, read_indices
from ..goldens.measures import first_wrong
from ..goldens.other_tokens import ids_failure, port_ids
from ..goldens.report import Comparison, some_names
from ..goldens.runs import split_key
from ..goldens.stored_golden import Golden, read_golden
from ..model import AnyModel
from .results import Verdict
from .stored_suite import Case

OWN_IDS = "tokenized_ids"  # It is not `prompt_ids`, under which a port may save the ids that it was fed.
REQUEST = re.compile(r"request\.(\d{1,9})\.")
# A broken port fails most cases for one reason, so only so many causes are sought: in all, and for one module.
MOST_SEARCHES = 6
SEARCHES_FOR_A_MODULE = 2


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

    def verdict(self, case: Case, output: Path) -> Verdict:
        goldens = [read_golden(self.root / path) for path in case.goldens]
        prompts = _prompts(self.root / case.input)
        require(len(goldens) in (0, len(prompts)), f"{self.root / case.input}: its requests are not its goldens'")
        try:
            tensors = read_arrays(array_files(output), sum(golden.values for golden in goldens))
        except RefzooError as error:
            return Verdict("failed", f"its output cannot be read: {str(error).replace(f'{output}/', '')}")
        self.ignored |= dict.fromkeys(sorted(path.name for path in set(output.iterdir()) - set(array_files(output))))
        by_request = _by_request(tensors, len(prompts))
        if not goldens:
            return _of_ids(by_request, prompts)

        model = goldens[0].open_model(None)
        summaries = []
        earlier_ids: list[int] = []
        for number, (golden, own) in enumerate(zip(goldens, by_request, strict=True)):
            try:
                verdict = self._of_request(golden, own, model, earlier_ids)
            except RefzooError as error:
                verdict = Verdict("failed", f"its output cannot be judged: {error}")
            if verdict.status == "failed":
                return _in_request(verdict, number)
            summaries.append(verdict)
            earlier_ids += [token for one in golden.about.inputs.passes().values() for token in one.ids]
        return max(summaries, key=lambda verdict: verdict.is_weak)

    def _of_request(
        self, golden: Golden, tensors: dict[str, Tensor], model: AnyModel, earlier_ids: list[int]
    ) -> Verdict:
        judged = self._judged(golden, tensors, model, earlier_ids)
        report = judged.report
        self._note_ignored(report, model)
        if report.passed:
            return Verdict("passed", report.headline(), is_weak=report.weakness is not None)
        if first_wrong(report.tensors) and self._may_search(report):
            with tempfile.TemporaryDirectory() as scratch:
                if denser := denser_golden(golden, model, report.not_in_golden, Path(scratch) / "golden"):
                    judged = self._judged(denser, tensors, model, earlier_ids)
                judged.comparing.explain(judged.report)
        report = judged.report
        summary = report.failure()
        if report.missing and first_wrong(report.tensors):
            summary += f"; {some_names('required, and missing', report.missing)}"
        return Verdict("failed", summary, report.first_failure, report.likely_cause)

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
        if self.explain and is_new:
            self.searches[path] += 1
        return self.explain and is_new


def _prompts(path: Path) -> list[list[int]]:
    with blame(path):
        requests = Settings(read_json(path)).get("requests", list)
        return [read_indices(Settings(request, "requests."), "prompt_ids", ID_LIMIT) for request in requests]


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
