"""The result of training or measuring, as text and as HTML."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, NotRequired, TypedDict

from ..display import Report, as_text, join, shorten, table, text_table
from ..terminal import inert_line
from .intervals import Interval
from .logs import LogLine
from .metrics import Bin, ClassMetrics, DecisionMetrics

CHANGES_SHOWN = 20  # in a table; the dict has them all
CLASSES_SHOWN = 12  # as the columns of a confusion matrix
LISTED_APART = frozenset(
    (
        "by_type",
        "reliability",
        "changes",
        "crossings",
        "intervals",
        "per_class",
        "confusion",
        "predictions",
        "validation",
    )
)


class Differences(TypedDict):
    """How far two models' answers are apart. A change has its `place`, and the answers `before` and `after`."""

    answers: int
    largest_probability_change: float
    changed_answers: int
    changes: list[dict[str, str]]


class Crossing(TypedDict):
    """An answer whose probability reaches the threshold in only one of two models."""

    place: str
    answer: str
    before: float
    after: float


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

    # From `finetune`; `calibrate` gives `output`, `temperatures` and the two log losses.
    output: str
    base: str
    base_revision: str  # for a model from the hub
    method: str
    seed: int
    recipe: dict[str, object]
    examples: int
    steps: int  # those that were taken
    stopped_early: bool
    resumed_at: int
    first_epoch_loss: float
    last_epoch_loss: float
    last_epoch_balance_loss: float  # with experts
    best_step: int  # with validation: the one that was exported
    best_eval_loss: float
    best_eval_accuracy: float  # at that step
    validation: list[LogLine]  # the steps that were validated
    log_file: str
    temperatures: dict[str, float]
    log_loss_before: float
    log_loss_after: float
    export: Differences

    # From `evaluate`.
    intervals: dict[str, Interval]
    predictions: list[Mapping[str, object]]  # in the data's order

    # From `evaluate`, for decisions and classifiers.
    per_class: dict[str, ClassMetrics]
    confusion: dict[str, dict[str, int]]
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
    threshold: float
    crossed: int
    crossings: list[Crossing]

    def _overview(self) -> Table:
        """A row for each figure. Where there are several types of question, each has a column."""
        figures = {key: value for key, value in self.items() if key not in LISTED_APART}
        if "export" in self:
            figures["export"] = {key: value for key, value in self.export.items() if key not in LISTED_APART}
        if "question" in self:
            options = list(self.question.get("criteria") or [self.question["type"]])
            figures["question"] = f"{as_text(self.question['instructions'])} ({as_text(options)})"
        if "recipe" in self:
            figures["recipe"] = {key: value for key, value in self.recipe.items() if value and key not in self}
        for key, (low, high) in self.get("intervals", {}).items():
            figures[key] = f"{as_text(self[key])} (95%: {low:.3g} to {high:.3g})"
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
        if "per_class" in self:
            tables.append(self._classes())
        for key in ("changes", "crossings"):
            if shown := self.get(key, [])[:CHANGES_SHOWN]:
                rows: list[Sequence[object]] = [list(map(_visible, change.values())) for change in shown]
                if more := len(self[key]) - len(shown):
                    rows.append([f"and {more:,} more", *[""] * (len(shown[0]) - 1)])
                tables.append(Table(list(shown[0]), rows))
        return tables

    def _classes(self) -> Table:
        """Each label's figures and, where the classes are few, how often it got each answer."""
        answers = list(self.per_class) if len(self.per_class) <= CLASSES_SHOWN else []
        rows: list[Sequence[object]] = []
        for label, figures in self.per_class.items():
            rows.append([label, *figures.values(), *(self.confusion[label][answer] for answer in answers)])
        return Table(["label", *ClassMetrics.__annotations__, *(f"as {answer}" for answer in answers)], rows)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self._tables()))

    def __repr__(self) -> str:
        numbers = {key: value for key, value in self.items() if isinstance(value, float | int) or key == "temperatures"}
        listed = ", ".join(f"{key}={as_text(value)}" for key, value in numbers.items())
        return f"Figures({shorten(inert_line(listed), 160)})"

    def _html(self) -> str:
        return join(table(rows, header) for header, rows in self._tables())


def _visible(value: object) -> object:
    """A token may be all white space."""
    return repr(value) if isinstance(value, str) and not value.strip() else value
