"""A comparison's result, as text and as HTML."""

from typing import Any

from ..display import GREEN, RED, Report, chip, heading, join, note, table, text_table

CONTEXT = 5  # tensors shown on each side of the first failure
HEADER = ("tensor", "error", "limit", "")


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}"


class Comparison(Report):
    """`passed`, `first_failure`, `likely_cause`, and `tensors` in execution order."""

    def _headline(self) -> str:
        if self["passed"]:
            return f"PASSED: {len(self['tensors'])} tensors are within their limits"
        if not self["first_failure"]:
            return "FAILED: nothing was compared"
        line = next(line for line in self["tensors"] if not line["passed"])
        where = (
            ", from position {from_position} (worst at position {position}, channel {channel})".format_map(line)
            if line["error"]
            else ""
        )
        return f"FAILED: first wrong at {line['name']}{where}"

    def _rows(self) -> list[tuple[Any, ...]]:
        """Around the first failure; or, for a pass, the tensors nearest their limits."""
        lines = self["tensors"]
        if self["passed"]:
            nearest = sorted(lines, key=lambda line: line["error"] / line["limit"])[-CONTEXT:]
            shown = [line for line in lines if line in nearest]
        else:
            first = next((index for index, line in enumerate(lines) if not line["passed"]), 0)
            shown = lines[max(0, first - CONTEXT) : first + CONTEXT + 1]
        return [
            (line["name"], _figure(line["error"]), _figure(line["limit"]), "ok" if line["passed"] else "WRONG")
            for line in shown
        ]

    def _remarks(self) -> list[str]:
        wrong = sum(not line["passed"] for line in self["tensors"])
        counts = f"{len(self['tensors'])} compared, {wrong} wrong"
        remarks = [f"{counts}; method: {self['method']}; arithmetic: {self['arithmetic']}"]
        for title, names in (("not compared", self["not_compared"]), ("not in the golden", self["not_in_golden"])):
            remarks += [f"{title} ({len(names)}): {', '.join(names[:3])}{', …' * (len(names) > 3)}"] * bool(names)
        return remarks + self["notes"]

    def __str__(self) -> str:
        top = "\n".join(filter(None, (self._headline(), self["likely_cause"])))
        rows = text_table([HEADER, *self._rows()]) if self["tensors"] else ""
        return "\n\n".join(filter(None, (top, rows, "\n".join(self._remarks()))))

    def __repr__(self) -> str:
        return f"Comparison({self._headline()})"

    def _html(self) -> str:
        rows = [(*row[:3], chip(row[3], GREEN if row[3] == "ok" else RED)) for row in self._rows()]
        cause = heading(self["likely_cause"] or "")
        return (
            chip(self._headline(), GREEN if self["passed"] else RED)
            + cause
            + table(rows, HEADER)
            + join(map(note, self._remarks()))
        )
