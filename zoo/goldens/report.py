"""A comparison's result, as text and as HTML."""

from typing import NamedTuple

from ..display import GREEN, RED, Report, chip, heading, join, note, table, text_table
from ..terminal import inert, inert_line
from .measures import Line, first_wrong
from .routing import Flip

CONTEXT = 5  # tensors shown on each side of the first failure
NAMES_SHOWN = 3
HEADER = ("tensor", "error", "limit", "")


class TableRow(NamedTuple):
    name: str
    error: str
    limit: str
    mark: str


def _table_row(line: Line) -> TableRow:
    error = "" if line["error"] is None else f"{line['error']:.1e}"
    return TableRow(line["name"], error, f"{line['limit']:.1e}", "ok" if line["passed"] else "WRONG")


def some_names(title: str, names: list[str]) -> str:
    shown = inert_line(", ".join(names[:NAMES_SHOWN]))
    more = ", …" if len(names) > NAMES_SHOWN else ""
    return f"{title} ({len(names)}): {shown}{more}"


class Comparison(Report):
    """The result of `compare`. It is a dict, whose keys are also these attributes."""

    passed: bool
    first_failure: str | None
    likely_cause: str | None
    tensors: list[Line]  # in execution order
    not_compared: list[str]
    not_in_golden: list[str]
    method: str  # "replay" or "end to end"
    arithmetic: str
    notes: list[str]
    routing_flips: list[Flip]  # those that were excused as near ties

    def _headline(self) -> str:
        if self.passed:
            is_partial = self.routing_flips and self.method != "replay"
            extent = ", but only up to a routing flip" if is_partial else ""
            return f"PASSED: {len(self.tensors)} tensors are within their limits{extent}"
        line = first_wrong(self.tensors)
        if line is None:
            return "FAILED: nothing was compared"
        headline = f"FAILED: first wrong at {inert_line(line['name'])}"
        if not line["error"]:
            return headline
        worst = f"worst at position {line['position']}, channel {line['channel']}"
        return f"{headline}, from position {line['from_position']} ({worst})"

    def _shown_lines(self) -> list[Line]:
        """Around the first failure; or, for a pass, the tensors nearest their limits."""
        failure = first_wrong(self.tensors)
        if failure is None:
            by_nearness = sorted(self.tensors, key=lambda line: (line["error"] or 0) / line["limit"])
            return [line for line in self.tensors if line in by_nearness[-CONTEXT:]]
        first = self.tensors.index(failure)
        return self.tensors[max(0, first - CONTEXT) : first + CONTEXT + 1]

    def _remarks(self) -> list[str]:
        wrong = sum(not line["passed"] for line in self.tensors)
        remarks = [f"{len(self.tensors)} compared, {wrong} wrong; method: {self.method}; arithmetic: {self.arithmetic}"]
        if self.not_compared:
            remarks.append(some_names("not compared", self.not_compared))
        if self.not_in_golden:
            remarks.append(some_names("not in the golden", self.not_in_golden))
        if self.routing_flips:
            places = [f"{flip['name']} at position {flip['position']}" for flip in self.routing_flips]
            remarks.append(some_names("routing flips excused as near ties", places))
        return remarks + self.notes

    def __str__(self) -> str:
        lines = [self._headline()]
        if self.likely_cause:
            lines.append(inert_line(self.likely_cause))
        if self.tensors:
            lines += ["", text_table([HEADER, *map(_table_row, self._shown_lines())])]
        lines += ["", *map(inert, self._remarks())]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Comparison({self._headline()})"

    def _html(self) -> str:
        rows = []
        for line in self._shown_lines():
            row = _table_row(line)
            rows.append(row._replace(mark=chip(row.mark, GREEN if line["passed"] else RED)))
        headline = chip(self._headline(), GREEN if self.passed else RED)
        return join([headline, heading(self.likely_cause or ""), table(rows, HEADER), *map(note, self._remarks())])
