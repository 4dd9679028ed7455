"""The result of training or measuring, as text and as HTML."""

from collections.abc import Mapping, Sequence
from typing import Any

from refzoo.display.showing import Report, as_text, join, shorten, table, text_table
from refzoo.display.terminal import inert_line

ROWS_SHOWN = 20  # in a table; the dict has them all
CLASSES_SHOWN = 12  # as the columns of a confusion matrix
OF_EACH_QUESTION = ("questions", "accuracy", "macro_f1", "log_loss", "brier", "order_flip_rate")
OF_EACH_CLASS = ("precision", "recall", "f1", "support")
IN_OVERVIEW = ("question", "labels", "recipe", "temperatures", "export")  # with every single number or text

Table = tuple[Sequence[str], list[Sequence[object]]]  # its header, which may be empty, and its rows


class Figures(Report):
    """The result of `finetune`, `evaluate`, `calibrate` or `drift`.

    It has only the keys that apply to it, and each is also an attribute. These are the main ones.
    """

    output: str
    steps: int
    loss: float
    perplexity: float
    accuracy: float
    wer: float
    cer: float
    normaliser: str
    kl: float
    kl_median: float
    kl_p99: float
    intervals: dict[str, list[float]]
    predictions: list[Mapping[str, Any]]
    by_question: dict[str, "Figures"]  # by a question's id, or by its instructions where it has none

    def _overview(self) -> Table:
        """A row for each figure. Where there are several types of question, each has a column."""
        figures = {key: value for key, value in self.items() if key in IN_OVERVIEW or _is_single(value)}
        if "export" in self:
            figures["export"] = {key: value for key, value in self.export.items() if _is_single(value)}
        if "question" in self:
            options = list(self.question.get("criteria") or [self.question["type"]])
            figures["question"] = f"{as_text(self.question['instructions'])} ({as_text(options)})"
        if "recipe" in self:
            figures["recipe"] = {key: value for key, value in self.recipe.items() if value and key not in self}
            if self.recipe["method"] != "lora":
                figures["recipe"].pop("rank", None)
        for key, (low, high) in self.get("intervals", {}).items():
            if low < high:  # Where all rows agree, resampling them says nothing about other rows.
                figures[key] = f"{as_text(self[key])} (95%: {low:.3g} to {high:.3g})"
        by_type = self.get("by_type", {})
        if len(by_type) < 2:
            return (), list(figures.items())
        rows: list[Sequence[object]] = []
        for key, value in figures.items():
            of_each_type = [metrics.get(key, "") for metrics in by_type.values()]
            rows.append([key, value, *of_each_type])
        return ("", "all", *by_type), rows

    def _tables(self) -> list[Table]:
        tables = [self._overview()]
        if "per_class" in self:
            tables.append(self._classes("label"))
        elif "by_question" in self:
            tables += self._questions()
        for key in ("changes", "crossings"):
            if shown := self.get(key, [])[:ROWS_SHOWN]:
                rows: list[Sequence[object]] = [list(map(_visible, change.values())) for change in shown]
                tables.append(_first_rows(list(shown[0]), rows, len(self[key])))
        return tables

    def _questions(self) -> list[Table]:
        """A row for each question, and then each one's classes."""
        shown = list(self.by_question.items())[:ROWS_SHOWN]
        rows: list[Sequence[object]] = [[shorten(name), *map(each.get, OF_EACH_QUESTION)] for name, each in shown]
        classes = [each._classes(shorten(name)) for name, each in shown if "per_class" in each]
        return [_first_rows(["question", *OF_EACH_QUESTION], rows, len(self.by_question)), *classes]

    def _classes(self, title: str) -> Table:
        """Each label's figures and, where the classes are few, how often it got each answer."""
        answers = list(self.per_class) if len(self.per_class) <= CLASSES_SHOWN else []
        rows: list[Sequence[object]] = []
        for label, figures in self.per_class.items():
            counts = [self.confusion[label][answer] for answer in answers]
            rows.append([label, *map(figures.get, OF_EACH_CLASS), *counts])
        return [title, *OF_EACH_CLASS, *(f"as {answer}" for answer in answers)], rows

    def __str__(self) -> str:
        return "\n\n".join(text_table([header, *rows] if header else rows) for header, rows in self._tables())

    def __repr__(self) -> str:
        numbers = {key: value for key, value in self.items() if isinstance(value, float | int) or key == "temperatures"}
        listed = ", ".join(f"{key}={as_text(value)}" for key, value in numbers.items())
        return f"Figures({shorten(inert_line(listed), 160)})"

    def _html(self) -> str:
        return join(table(rows, header) for header, rows in self._tables())


def _first_rows(header: Sequence[str], rows: list[Sequence[object]], count: int) -> Table:
    if more := count - len(rows):
        rows = [*rows, [f"and {more:,} more", *[""] * (len(header) - 1)]]
    return header, rows


def _is_single(value: object) -> bool:
    return not isinstance(value, list | dict)


def _visible(value: object) -> object:
    """A token may be all white space."""
    return repr(value) if isinstance(value, str) and not value.strip() else value
