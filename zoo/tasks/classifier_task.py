"""Training and measuring a classifier, on rows of text and label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.data.fields import Fields
from refzoo.data.rows import Data, Rows, some_of, what_it_has
from refzoo.exploring.hooks import capture
from refzoo.loaders.plain_numbers import plain
from refzoo.loaders.wrappers import unwrapped
from refzoo.models import Classifier, ClassifierConfig
from refzoo.ops.devices import run_where_it_lies
from refzoo.ops.errors import blame, require
from refzoo.pooled.classifying import ClassifierModel

from .base_task import Batch, Purpose, as_prompts, importances, padded_ids, row_text
from .choice_task import ChoiceExample, ChoiceTask, Judged, with_fitting_classes
from .labels import Choices, as_number, distinct_keys, label_names, yes_or_no
from .trained_rows import fingerprint

NO_VALUE = ("n/a", "#n/a", "na", "nan", "null", "-", "?")  # as spreadsheets, R and pandas write it


@dataclass(frozen=True)
class ClassifierExample(ChoiceExample):
    text: str
    ids: list[int]
    state: Tensor | None = None  # [D]: the hidden state that the head reads, where only the head is trained

    @property
    def size(self) -> int:
        return len(self.ids) if self.state is None else 1

    @property
    def _content(self) -> object:
        return self.ids, self.target


class ClassifierTask(ChoiceTask[ClassifierModel, ClassifierExample]):
    unit = "texts"

    def __init__(self, model: ClassifierModel) -> None:
        super().__init__(model)
        with blame(model.source or model.name):
            self.choices = _choices_of(model.config)

    @property
    def head(self) -> nn.Module:
        return unwrapped(self.model.module).score

    def rows(self, data: Data, purpose: Purpose) -> Rows:
        return with_fitting_classes(super().rows(data, purpose), self.choices)

    def examples(self, row: Fields, place: str, purpose: Purpose) -> list[ClassifierExample]:
        require("text" in row, f"there is no text; a classifier's row has text and label, and {what_it_has(row)}")
        text = row_text(row)
        row.get("label")  # Reading it keeps it out of the warning about unused fields.
        label = _row_label(row) if self.needs_labels(purpose) else None
        return [
            ClassifierExample(place, self.choices, self.choices.target(label), text, list(self.model.one_row(text).ids))
        ]

    def batch(self, examples: Sequence[ClassifierExample]) -> Batch:
        device = self.model.device
        batch = {"targets": torch.tensor([example.target for example in examples], device=device)}
        batch |= importances(examples, device)
        kept = [example.state for example in examples if example.state is not None]
        if kept:
            return batch | {"states": torch.stack(kept).to(device)}
        return batch | padded_ids([example.ids for example in examples], device)

    def answer_logits(self, module: nn.Module, batch: Batch) -> Tensor:
        if "ids" in batch:
            with as_prompts(batch):
                logits = module(batch["ids"], batch["real"].sum(1))
        else:
            logits = run_where_it_lies(cast(Classifier, unwrapped(module)).score, batch["states"])
        return _answer_logits(logits)

    def learn_from(self, teacher: Self) -> None:
        cause = f"its labels are {some_of(teacher.choices.keys)}"
        require(set(teacher.choices.keys) == set(self.choices.keys), f"{cause}, not {some_of(self.choices.keys)}")
        super().learn_from(teacher)

    def taught(self, examples: Sequence[ClassifierExample]) -> list[ClassifierExample]:
        assert self.teacher
        answers = (judged.probabilities() for judged in self.teacher.judge(examples))
        return [
            replace(example, target=[answer[key] for key in self.choices.keys])
            for example, answer in zip(examples, answers, strict=True)
        ]

    def states_added(self, examples: Sequence[ClassifierExample]) -> list[ClassifierExample]:
        module = unwrapped(self.model.module)
        with capture(module, "pool") as seen:
            self.answer_logits(module, self.batch(examples))
        return [replace(example, state=state) for example, state in zip(examples, seen["pool"][0].cpu(), strict=True)]

    def probabilities(self, example: ClassifierExample) -> Tensor:
        return _answer_logits(self.model.logits([example.text])).double().softmax(-1)

    def judge(self, examples: Sequence[ClassifierExample]) -> list[Judged]:
        keys = list(self.choices.keys)
        logits = _answer_logits(self.model.logits([example.text for example in examples]))
        # The rows go through NumPy, since a view of a tensor would be pickled with all of it for other processes.
        rows = map(torch.from_numpy, logits.cpu().double().log_softmax(-1).numpy())
        return [
            Judged(keys, example.target, log_p, place=example.place)
            for example, log_p in zip(examples, rows, strict=True)
        ]

    def asked(self) -> dict[str, object]:
        return {"labels": self.model.labels}

    def fingerprints(self, example: ClassifierExample) -> Sequence[str]:
        return [fingerprint(example.text)]


def _answer_logits(logits: Tensor) -> Tensor:
    """A single label's z becomes (0, z), whose softmax is that of no and yes under the sigmoid."""
    return F.pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits


def _row_label(row: Mapping[str, Any]) -> object:
    label = plain(row.get("label"))
    is_missing = label is None or label != label or not str(label).strip()  # pandas leaves NaN in an empty cell.
    require(not is_missing, f"there is no label; {what_it_has(row)}")
    return label


def labels_in(rows: Rows) -> list[str]:
    """Numbers are in numerical order, no comes before yes, and other names are in alphabetical order.

    Those that a `ClassLabel` declares keep its order, so that its numbers are the classifier's indices.
    """
    if len(rows.classes) > 1:
        return list(rows.classes)
    names = rows.parse(lambda row, place: label_names([_row_label(row)]), names_unused=False)
    numbers = {name: number for name in set(names) if (number := as_number(name)) is not None}
    with blame(rows.name):
        if all(yes_or_no(name) is not None for name in set(names)):
            labels = distinct_keys(names, yes_or_no)
        elif numbers.keys() == set(names):
            has_fractions = not all(number.is_integer() for number in numbers.values())
            are_measurements = has_fractions and len(numbers) > len(names) / 2
            require(not are_measurements, "the labels are fractions that mostly differ; refzoo trains no regression")
            labels = sorted(distinct_keys(names), key=numbers.__getitem__)
        else:
            labels = distinct_keys(names)
            gaps = [label for label in labels if label.lower() in NO_VALUE]
            advice = "remove those rows, or rename the label if it is a class"
            require(not (numbers and gaps), f"among numbers, {some_of(gaps)} marks a missing label; {advice}")
        found = some_of(labels)
        require(len(labels) > 1, f"a new classifier needs at least two labels, and the rows have only {found}")
    return labels


def _choices_of(config: ClassifierConfig) -> Choices:
    """A model with one label answers whether that label holds."""
    labels = config.labels
    refusal = "which refzoo runs but does not train or measure"
    require(config.activation != "none", f"this is a regression model, {refusal}")
    if len(labels) == 1:
        return Choices(("false", "true"), "the answers of a classifier with one label", are_yes_and_no=True)
    require(config.activation == "softmax", f"this is a multi-label classifier, {refusal}")
    require(len(set(labels)) == len(labels), "two of the classifier's labels have the same name")
    return Choices(
        labels,
        "the classifier's labels",
        are_yes_and_no=len(labels) == 2 and {yes_or_no(label) for label in labels} == {False, True},
        takes_indices=all(as_number(label) is None for label in labels),
    )
