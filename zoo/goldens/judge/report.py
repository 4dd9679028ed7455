"""A comparison's result, as text and as HTML."""

from typing import NamedTuple

from refzoo.display.showing import GREEN, RED, Report, chip, heading, join, note, table, text_table
from refzoo.display.terminal import inert, inert_line
from refzoo.goldens.record.keys import NAMES_SHOWN, some_names
from refzoo.goldens.record.routing import Flip

from .verdicts import Line, first_wrong

CONTEXT = 5  # tensors shown on each side of the first failure
NEAR_OVERFLOW = 0.25  # of float16's range
HEADER = ("tensor", "error", "limit", "")


class TableRow(NamedTuple):
    name: str
    error: str
    limit: str
    mark: str


def _table_row(line: Line) -> TableRow:
    error = "" if line["error"] is None else f"{line['error']:.1e}"
    return TableRow(line["name"], error, f"{line['limit']:.1e}", "ok" if line["passed"] else "WRONG")


class Comparison(Report):
    """The result of `compare`. It is a dict, whose keys are also these attributes."""

    passed: bool
    first_failure: str | None
    likely_cause: str | None
    tensors: list[Line]  # in execution order
    not_compared: list[str]
    not_in_golden: list[str]
    near_names: dict[str, str]  # from a name in `not_in_golden` to the key that it may have meant
    missing: list[str]  # what was required, and not compared
    gaps: list[str]  # phrases that say what a pass leaves open
    weakness: str | None  # why a pass shows little, and what to save
    would_pass_as: str | None  # a coarser arithmetic
    kl: float | None
    top1_agreement: float | None
    method: str  # "replay" or "end to end"
    arithmetic: str
    cache_type: str | None
    notes: list[str]
    routing_flips: list[Flip]  # those that were excused as near ties

    def headline(self) -> str:
        """The verdict, with what it rests on and what was ignored."""
        clauses = [self._passing() if self.passed else f"FAILED: {self.failure()}"]
        if self.not_in_golden:
            clauses.append(self._ignoring())
        return inert_line("; ".join(clauses))

    def _passing(self) -> str:
        count = len(self.tensors)
        verdict = (
            f"PASSED: {count} tensors are within their limits" if count > 1 else "PASSED: 1 tensor is within its limit"
        )
        if count <= NAMES_SHOWN:
            verdict += f" ({', '.join(line['name'] for line in self.tensors)})"
        if self.gaps:
            verdict += f", but {' and '.join(self.gaps)}"
        return f"{verdict}; the pass is weak: {self.weakness}" if self.weakness else verdict

    def failure(self) -> str:
        """Why it failed, in a phrase."""
        line = first_wrong(self.tensors)
        if line is None:
            if self.missing:
                return some_names("required, and missing", self.missing)
            return "a replay is required, and there was none" if self.tensors else "nothing was compared"
        verdict = f"first wrong at {line['name']}"
        if not line["error"]:
            return verdict
        worst = f"worst at position {line['position']}, channel {line['channel']}"
        return f"{verdict}, from position {line['from_position']} ({worst})"

    def _ignoring(self) -> str:
        """The names with a suggestion come first."""
        names = [f"{name} (did you mean {key}?)" for name, key in self.near_names.items()]
        names += [name for name in self.not_in_golden if name not in self.near_names]
        return some_names("ignored, since the golden has no such names", names)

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
        arithmetic = f"{self.arithmetic}, with a {self.cache_type} cache" if self.cache_type else self.arithmetic
        remarks = [f"{len(self.tensors)} compared, {wrong} wrong; method: {self.method}; arithmetic: {arithmetic}"]
        if self.top1_agreement is not None:
            divergence = "" if self.kl is None else f"mean KL {self.kl:.2g} nats, "
            remarks.append(f"against the golden's logits: {divergence}top-1 agreement {self.top1_agreement:.0%}")
        if self.missing:
            remarks.append(some_names("required, and missing", self.missing))
        if self.not_compared:
            remarks.append(some_names("not compared", self.not_compared))
        if self.not_in_golden:
            remarks.append(some_names("not in the golden", self.not_in_golden))
        fullest = max(self.tensors, key=lambda line: line.get("float16_share", 0), default=None)
        if fullest and fullest.get("float16_share", 0) > NEAR_OVERFLOW:
            remarks.append(f"{fullest['name']} reaches {fullest['float16_share']:.0%} of float16's range")
        if self.routing_flips:
            places = [f"{flip['name']} at position {flip['position']}" for flip in self.routing_flips]
            remarks.append(some_names("routing flips excused as near ties", places))
        return remarks + self.notes

    def __str__(self) -> str:
        return f"{self.headline()}\n{self.details()}"

    def details(self) -> str:
        """All that follows the first line."""
        lines = []
        if self.likely_cause:
            lines.append(inert_line(self.likely_cause))
        if self.tensors:
            lines += ["", text_table([HEADER, *map(_table_row, self._shown_lines())])]
        lines += ["", *map(inert, self._remarks())]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Comparison({self.headline()})"

    def _html(self) -> str:
        rows = []
        for line in self._shown_lines():
            row = _table_row(line)
            rows.append(row._replace(mark=chip(row.mark, GREEN if line["passed"] else RED)))
        headline = chip(self.headline(), GREEN if self.passed else RED)
        return join([headline, heading(self.likely_cause or ""), table(rows, HEADER), *map(note, self._remarks())])
