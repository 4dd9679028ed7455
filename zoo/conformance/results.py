"""The results of a check: as a table, as HTML and as JUnit XML."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict
from xml.etree import ElementTree

from refzoo.loaders.containers.atomic import replacing_file
from refzoo.loaders.containers.user_paths import require_replaceable

from ..display import GREEN, GREY, RED, Report, chip, join, note, table, text_table
from ..goldens.report import some_names
from ..terminal import inert_line

Status = Literal["passed", "failed", "skipped"]
COLOURS: dict[Status, str] = {"passed": GREEN, "failed": RED, "skipped": GREY}
HEADER = ("case", "result", "what it is for")


class Verdict(NamedTuple):
    status: Status
    summary: str
    first_failure: str | None = None
    likely_cause: str | None = None
    is_weak: bool = False


class CaseResult(TypedDict):
    name: str
    purpose: str
    status: Status
    summary: str
    first_failure: str | None
    likely_cause: str | None
    weak: bool  # It passed, under limits that could hide a mistake.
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
        passed = counts["passed"] > 0 and not counts["failed"]
        return cls(passed=passed, counts=counts, cases=list(cases), ignored=dict(ignored))

    def headline(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.counts.items())
        if not self.passed:
            return f"FAILED: {counts}" if self.counts["failed"] else f"FAILED: no case passed; {counts}"
        weak = sum(case["weak"] for case in self.cases)
        advice = f"; {weak} of the passes are weak, so save more tensors or run the port in float32" if weak else ""
        return f"PASSED: {counts}{advice}"

    def _remarks(self) -> list[str]:
        remarks = []
        for case in self.cases:
            if case["status"] == "failed":
                lines = (f"{case['name']}: {case['summary']}", case["likely_cause"], case["repeat"])
                remarks.append("\n  ".join(inert_line(line) for line in lines if line))
        if self.ignored:
            names = [f"{name} (did you mean {key}?)" if key else name for name, key in self.ignored.items()]
            remarks.append(some_names("ignored, since they are no .npy or .bin file under a golden's key", names))
        reasons = Counter(case["summary"] for case in self.cases if case["status"] == "skipped")
        return remarks + [inert_line(f"{count} skipped: {reason}") for reason, count in reasons.items()]

    def __str__(self) -> str:
        rows = [(case["name"], _mark(case), case["purpose"]) for case in self.cases]
        return "\n\n".join([self.headline(), text_table([HEADER, *rows]), *self._remarks(), self.headline()])

    def __repr__(self) -> str:
        return f"Results({self.headline()})"

    def _html(self) -> str:
        rows = [(case["name"], chip(_mark(case), COLOURS[case["status"]]), case["purpose"]) for case in self.cases]
        headline = chip(self.headline(), GREEN if self.passed else RED)
        return join([headline, table(rows, HEADER), *map(note, self._remarks())])


def _mark(case: CaseResult) -> str:
    if case["status"] == "failed":
        return "FAILED"
    return "passed, weakly" if case["weak"] else case["status"]


def require_junit_target(path: Path) -> None:
    def is_junit(file: Path) -> bool:
        with file.open("rb") as content:
            return b"<testsuite" in content.read(256)

    require_replaceable(path, "a JUnit report", is_junit)


def write_junit(results: Results, path: Path) -> None:
    """A run in which no case passed gets an error of its own, since CI would show only skips as green."""
    counts = results.counts
    is_empty = not results.passed and not counts["failed"]
    figures = {
        "tests": len(results.cases) + is_empty,
        "failures": counts["failed"],
        "errors": int(is_empty),
        "skipped": counts["skipped"],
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
        tag = "failure" if case["status"] == "failed" else "skipped"
        outcome = ElementTree.SubElement(element, tag, message=_for_xml(case["summary"]))
        lines = (case["purpose"], case["likely_cause"], case["repeat"])
        outcome.text = "\n".join(_for_xml(line) for line in lines if line)


def _for_xml(text: str) -> str:
    """XML can hold no control character, half of a character or non-character."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
