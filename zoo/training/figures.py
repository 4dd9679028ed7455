"""The result of training or measuring, as text and as HTML."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, NotRequired, TypedDict

from ..display import Report, as_text, join, shorten, table, text_table
from ..terminal import inert_line
from .metrics import Bin, DecisionMetrics

CHANGES_SHOWN = 20  # in a table; the dict has them all
LISTED_APART = ("by_type", "reliability", "changes")


class Differences(TypedDict):
    """How far two models' answers are apart. A change has its `place`, and the answers `before` and `after`."""

    answers: int
    largest_probability_change: float
    changed_answers: int
    changes: list[dict[str, str]]


class AskedQuestion(TypedDict):
    type: str
    instructions: str
    criteria: NotRequired[Mapping[str, object] | Sequence[object] | None]


class Table(NamedTuple):
    header: Sequence[str]
    rows: list[Sequence[object]]

    def __str__(self) -> str:
        return text_table([self.header, *self.rows] if self.header else self.rows)


class Figures(Report):
    """The result of `finetune`, `evaluate`, `calibrate` or `drift`. Each has only the keys that apply to it."""

    task: str
    question: AskedQuestion  # for rows of text and label
    labels: list[str]  # a classifier's

    # From `finetune`; `calibrate` gives `output` and `temperatures`.
    output: str
    method: str
    examples: int
    steps: int
    resumed_at: int
    first_epoch_loss: float
    last_epoch_loss: float
    last_epoch_balance_loss: float  # with experts
    log_file: str
    temperatures: dict[str, float]
    export: Differences

    # From `evaluate`, for decisions and classifiers.
    questions: int
    accuracy: float
    macro_f1: float
    log_loss: float
    brier: float
    calibration_error: float
    order_flip_rate: float
    reliability: list[Bin]
    by_type: dict[str, DecisionMetrics]

    # From `evaluate`, for speech.
    wer: float
    cer: float
    exact_wer: float
    exact_cer: float
    clips: int
    flagged_chunks: int

    # From `evaluate`, for text.
    perplexity: float
    loss: float
    tokens: int

    # From `drift`.
    kl: float  # from the first model's distribution to the other's, in nats: the mean over the answers
    top1_agreement: float
    perplexity_ratio: float  # for text: the other's over the first's
    answers: int
    largest_probability_change: float
    changed_answers: int
    changes: list[dict[str, str]]

    def _overview(self) -> Table:
        """A row for each figure. Where there are several types of question, each has a column."""
        figures = {key: value for key, value in self.items() if key not in LISTED_APART}
        if "export" in self:
            figures["export"] = {key: value for key, value in self.export.items() if key not in LISTED_APART}
        if "question" in self:
            options = list(self.question.get("criteria") or [self.question["type"]])
            figures["question"] = f"{as_text(self.question['instructions'])} ({as_text(options)})"
        by_type = self.get("by_type", {})
        if len(by_type) < 2:
            return Table((), list(figures.items()))
        rows: list[Sequence[object]] = []
        for key, value in figures.items():
            of_each_type = [metrics.get(key, "") for metrics in by_type.values()]
            rows.append([key, value, *of_each_type])
        return Table(("", "all", *by_type), rows)

    def _tables(self) -> list[Table]:
        tables = [self._overview()]
        if self.get("changes"):
            shown = self.changes[:CHANGES_SHOWN]
            tables.append(Table(list(shown[0]), [list(change.values()) for change in shown]))
        return tables

    def __str__(self) -> str:
        return "\n\n".join(map(str, self._tables()))

    def __repr__(self) -> str:
        numbers = {key: value for key, value in self.items() if isinstance(value, float | int) or key == "temperatures"}
        listed = ", ".join(f"{key}={as_text(value)}" for key, value in numbers.items())
        return f"Figures({shorten(inert_line(listed), 160)})"

    def _html(self) -> str:
        return join(table(rows, header) for header, rows in self._tables())
