"""How good a model is on labelled rows, and how far two files of one model are apart."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from refzoo.loaders.progress import progress
from refzoo.loaders.sources import Source
from refzoo.ops.errors import require

from ..display import Report, as_text, join, shorten, table, text_table
from ..loading import as_model
from ..model import Model
from .data_files import Data
from .task import Task
from .tasks import training_task

SHOWN = 20  # changed answers in a table; the dict has them all


class Figures(Report):
    """The result of `finetune`, `evaluate`, `calibrate` or `drift`."""

    def _tables(self) -> list[tuple[Sequence[str], list[Sequence[Any]]]]:
        """A header and rows for each."""
        plain = {key: value for key, value in self.items() if key not in ("by_type", "reliability", "changes")}
        if isinstance(export := plain.get("export"), dict):
            plain["export"] = {key: value for key, value in export.items() if key != "changes"}
        if question := plain.get("question"):
            plain["question"] = (
                f"{as_text(question['instructions'])} ({as_text(list(question.get('criteria') or [question['type']]))})"
            )
        columns = self.get("by_type", {}) if len(self.get("by_type", ())) > 1 else {}
        header = ("", "all", *columns) if columns else ()
        rows: list[Sequence[Any]] = [
            (key, value, *(column.get(key, "") for column in columns.values())) for key, value in plain.items()
        ]
        changes = self.get("changes", [])[:SHOWN]
        return [(header, rows)] + (
            [(tuple(changes[0]), [tuple(change.values()) for change in changes])] if changes else []
        )

    def __str__(self) -> str:
        return "\n\n".join(text_table([header] * bool(header) + rows) for header, rows in self._tables())

    def __repr__(self) -> str:
        figures = ", ".join(
            f"{key}={as_text(value)}"
            for key, value in self.items()
            if isinstance(value, float | int) or key == "temperatures"
        )
        return f"Figures({shorten(figures, 160)})"

    def _html(self) -> str:
        return join(table(rows, header) for header, rows in self._tables())


def evaluate(model: Model | Source, data: Data, question: Any = None, **load_options: Any) -> Figures:
    """`accuracy` and more for decisions, `wer` and `cer` for speech, `perplexity` for text."""
    job = training_task(as_model(model, **load_options), question=question)
    examples = job.read(data, "evaluate")
    if seen := job.trained_on(examples):
        warnings.warn(f"the model was trained on {len(seen)} of these {len(examples)} questions", stacklevel=2)
    return Figures(task=job.model.task, **job.asked(), **job.measure(examples))


def drift(
    model: Model | Source, other: Model | Source, data: Data, question: Any = None, **load_options: Any
) -> Figures:
    """The largest change in a probability between two files of one model, and the answers that change."""
    jobs = [training_task(as_model(source, **load_options), question=question) for source in (model, other)]
    require(jobs[0].model.task == jobs[1].model.task, "the two models are of different kinds")
    examples, others = (job.read(data, "run") for job in jobs)
    same_tokens = [example.identity for example in examples] == [example.identity for example in others]
    require(same_tokens, "the two models tokenize these rows differently, so they are not files of one model")
    bar = progress("Comparing", "rows", examples)
    return Figures(
        differences(jobs[0], examples, map(jobs[0].probabilities, bar), map(jobs[1].probabilities, examples))
    )


def differences(
    job: Task, examples: Sequence[Any], firsts: Iterable[Tensor], seconds: Iterable[Tensor]
) -> dict[str, Any]:
    """An answer is a question's likeliest option, or the likeliest token at a scored place."""
    largest, changes = 0.0, []
    for example, first, second in zip(examples, firsts, seconds, strict=True):
        require(first.shape == second.shape, "the two models have different vocabularies")
        largest = max(largest, float((first - second).abs().max()))
        for index, (before, after) in enumerate(
            zip(first.argmax(-1).tolist(), second.argmax(-1).tolist(), strict=True)
        ):
            changes += [job.change(example, index, before, after)] if before != after else []
    answers = sum(example.weight for example in examples)
    return {
        "answers": answers,
        "largest_probability_change": largest,
        "changed_answers": len(changes),
        "changes": changes,
    }
