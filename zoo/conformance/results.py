"""The results of a check: as a table, as HTML and as JUnit XML."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict
from xml.etree import ElementTree

from refzoo.display.showing import GREEN, GREY, RED, Report, chip, join, note, table, text_table
from refzoo.display.terminal import inert_line
from refzoo.goldens.record.keys import some_names, split_key
from refzoo.loaders.containers.atomic import replacing_file
from refzoo.loaders.containers.user_paths import require_replaceable

Status = Literal["passed", "weak", "failed", "skipped"]  # A weak case is within limits that prove little.
COLOURS: dict[Status, str] = {"passed": GREEN, "weak": GREY, "failed": RED, "skipped": GREY}
HEADER = ("case", "result", "error", "limit", "what it is for")
PARTICULARS = re.compile(r"\S*[/\\\d]\S*")  # paths, times and sizes
REQUEST = re.compile(r"^request\.\d+\.")


class Verdict(NamedTuple):
    status: Status
    summary: str
    first_failure: str | None = None
    likely_cause: str | None = None
    error: float | None = None  # with the limit, that of the tensor which is furthest over it or nearest to it
    limit: float | None = None
    unsearched: bool = False  # A cause was wanted, but the quota of searches was spent.


class CaseResult(TypedDict):
    name: str
    purpose: str
    status: Status
    summary: str
    first_failure: str | None
    likely_cause: str | None
    error: float | None
    limit: float | None
    weak: bool  # It is within limits that could hide a mistake, and so does not count as passed.
    known_failure: bool  # The user's file lists it.
    unsearched: bool
    repeat: str  # the command that runs this case alone
    seconds: float


class Results(Report):
    """The result of `check`. It is a dict, whose keys are also these attributes."""

    passed: bool
    counts: dict[Status, int]
    cases: list[CaseResult]
    ignored: dict[str, str | None]  # the port's names and files that played no part, with the key that may be meant

    @classmethod
    def of(cls, cases: Sequence[CaseResult], ignored: Mapping[str, str | None]) -> "Results":
        counted = Counter(case["status"] for case in cases)
        counts = {status: counted[status] for status in COLOURS}
        passed = counts["passed"] > 0 and not any(map(_is_new_failure, cases))
        return cls(passed=passed, counts=counts, cases=list(cases), ignored=dict(ignored))

    def headline(self) -> str:
        counts = [f"{count} {status}" for status, count in self.counts.items() if count or status != "weak"]
        clauses = [", ".join(counts)]
        if not self.passed and not any(map(_is_new_failure, self.cases)):
            clauses.insert(0, "no case passed")
        if known := self._known("failed"):
            clauses.append(f"known failures: {len(known)}")
        if mended := self._known("passed"):
            clauses.append(f"known failures that passed: {len(mended)}")
        return f"{'PASSED' if self.passed else 'FAILED'}: {'; '.join(clauses)}"

    def _known(self, status: Status) -> list[str]:
        return [case["name"] for case in self.cases if case["known_failure"] and case["status"] == status]

    def _remarks(self) -> list[str]:
        groups = defaultdict(list)
        for case in filter(_is_new_failure, self.cases):
            groups[_likeness(case)].append(case)
        remarks = [_of_failures(group) for group in groups.values()]
        if unsearched := [case["name"] for case in self.cases if case["unsearched"]]:
            title = "no cause was sought, since a run has only a few searches; repeat a case alone to get its cause"
            remarks.append(some_names(title, unsearched))
        if mended := self._known("passed"):
            remarks.append(inert_line(f"passed, so remove them from the known failures: {', '.join(mended)}"))
        if weak := [case["name"] for case in self.cases if case["weak"]]:
            title = "weak, since a wrong port could pass too; save more tensors, or run the port in float32"
            remarks.append(some_names(title, weak))
        if self.ignored:
            names = [f"{name} (did you mean {key}?)" if key else name for name, key in self.ignored.items()]
            remarks.append(some_names("ignored, since they are no .npy or .bin file under a golden's key", names))
        reasons = Counter(case["summary"] for case in self.cases if case["status"] == "skipped")
        return remarks + [inert_line(f"{count} skipped: {reason}") for reason, count in reasons.items()]

    def __str__(self) -> str:
        rows = [(case["name"], _mark(case), *_figures(case), case["purpose"]) for case in self.cases]
        return "\n\n".join([self.headline(), text_table([HEADER, *rows]), *self._remarks(), self.headline()])

    def __repr__(self) -> str:
        return f"Results({self.headline()})"

    def _html(self) -> str:
        rows = [
            (case["name"], chip(_mark(case), COLOURS[case["status"]]), *_figures(case), case["purpose"])
            for case in self.cases
        ]
        headline = chip(self.headline(), GREEN if self.passed else RED)
        return join([headline, table(rows, HEADER), *map(note, self._remarks())])


def _is_new_failure(case: CaseResult) -> bool:
    return case["status"] == "failed" and not case["known_failure"]


def _mark(case: CaseResult) -> str:
    if case["status"] != "failed":
        return case["status"]
    return "known failure" if case["known_failure"] else "FAILED"


def _figures(case: CaseResult) -> list[str]:
    return ["" if figure is None else f"{figure:.1e}" for figure in (case["error"], case["limit"])]


def _likeness(case: CaseResult) -> tuple[str, str | None]:
    """Failures are alike if they have one module and one cause, or one message but for its paths and numbers."""
    if key := case["first_failure"]:
        return split_key(REQUEST.sub("", key))[1], case["likely_cause"]
    what, _, words = case["summary"].partition(": ")
    return what, PARTICULARS.sub("", words)


def _of_failures(alike: Sequence[CaseResult]) -> str:
    first, *others = alike
    lines = [f"{first['name']}: {first['summary']}", first["likely_cause"], first["repeat"]]
    if others:
        lines.append(f"{len(others)} more failed alike: {', '.join(case['name'] for case in others)}")
    return "\n  ".join(inert_line(line) for line in lines if line)


def require_junit_target(path: Path) -> None:
    def is_junit(file: Path) -> bool:
        with file.open("rb") as content:
            return b"<testsuite" in content.read(256)

    require_replaceable(path, "a JUnit report", is_junit)


def write_junit(results: Results, path: Path) -> None:
    """A run in which no case passed gets an error of its own, since CI would show only skips as green."""
    failures = sum(map(_is_new_failure, results.cases))
    is_empty = not results.passed and not failures
    figures = {
        "tests": len(results.cases) + is_empty,
        "failures": failures,
        "errors": int(is_empty),
        "skipped": len(results.cases) - results.counts["passed"] - failures,
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {key: str(count) for key, count in figures.items()}, name="refzoo"
    )
    for case in results.cases:
        _add_case(suite, case)
    if is_empty:
        whole = ElementTree.SubElement(suite, "testcase", classname="refzoo", name="some case passes")
        ElementTree.SubElement(whole, "error", message=results.headline())
    ElementTree.indent(root)
    with replacing_file(path) as file:
        ElementTree.ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)


def _add_case(suite: ElementTree.Element, case: CaseResult) -> None:
    group, _, _ = case["name"].rpartition("/")
    names = {"classname": _for_xml(group), "name": _for_xml(case["name"]), "time": f"{case['seconds']:.3f}"}
    element = ElementTree.SubElement(suite, "testcase", names)
    if case["status"] != "passed":
        tag = "failure" if _is_new_failure(case) else "skipped"
        is_excused = tag == "skipped" and case["status"] != "skipped"
        message = f"{_mark(case)}: {case['summary']}" if is_excused else case["summary"]
        outcome = ElementTree.SubElement(element, tag, message=_for_xml(message))
        lines = (case["purpose"], case["likely_cause"], case["repeat"])
        outcome.text = "\n".join(_for_xml(line) for line in lines if line)
    elif case["known_failure"]:
        ElementTree.SubElement(element, "system-out").text = "It passed, so remove it from the known failures."
    if case["error"] is not None:
        properties = ElementTree.SubElement(element, "properties")
        for name, figure in zip(("error", "limit"), _figures(case), strict=True):
            ElementTree.SubElement(properties, "property", name=name, value=figure)


def _for_xml(text: str) -> str:
    """XML can hold no control character, half of a character or non-character."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
