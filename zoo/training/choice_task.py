"""What the tasks share whose models choose among named answers: decisions and classifiers."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from torch import Tensor, nn

from refzoo.ops.errors import blame, require

from ..arguments import require_number
from ..records import Record
from .base_task import Batch, ClassWeights, Example, ItsModel, Purpose, Task, with_any_weight
from .data_files import Data, Rows, read_rows, some_of
from .fields import HEAVIEST, Fields
from .labels import Choices
from .losses import decision_loss
from .metrics import Judged

ItsExample = TypeVar("ItsExample", bound=Example)


class ChoiceTask(Task[ItsModel, ItsExample, Judged]):
    shapes = (("text", "label"),)

    def choices_of(self, example: ItsExample) -> Choices:
        raise NotImplementedError

    def target_of(self, example: ItsExample) -> Sequence[float]:
        raise NotImplementedError

    def answer_logits(self, module: nn.Module, batch: Batch) -> Tensor:
        """[B, answers], with −inf on padding."""
        raise NotImplementedError

    def rows(self, data: Data, purpose: Purpose) -> Rows:
        return read_rows(data, [["text"]] if purpose == "run" else self.shapes, self.columns)

    def validate(self, batch: Batch) -> dict[str, float]:
        logits = self.answer_logits(self.model.module, batch)
        targets = batch["targets"]
        is_right = targets.gather(1, logits.argmax(1, keepdim=True))[:, 0] == targets.amax(1)
        return {"loss": float(decision_loss(logits, targets, brier=0)), "accuracy": float(is_right.double().mean())}

    def with_class_weights(self, examples: Sequence[ItsExample], weights: ClassWeights) -> list[ItsExample]:
        """A soft label takes the mean of its classes' weights."""
        with blame("class_weights"):
            by_key = self._balanced(examples) if weights == "balanced" else self._named(examples, weights)
        weighed = []
        for example in examples:
            shares = zip(self.choices_of(example).keys, self.target_of(example), strict=True)
            weight = math.fsum(share * by_key.get(key, 1) for key, share in shares)
            weighed.append(replace(example, importance=example.importance * weight))
        return with_any_weight(weighed, "class_weights")

    def _balanced(self, examples: Sequence[ItsExample]) -> dict[str, float]:
        """Each class then weighs as much in all as any other."""
        totals: dict[str, float] = defaultdict(float)
        for example in examples:
            for key, share in zip(self.choices_of(example).keys, self.target_of(example), strict=True):
                if share:
                    totals[key] += share * example.importance
        mean = math.fsum(totals.values()) / len(totals)
        return {key: mean / total for key, total in totals.items()}

    def _named(self, examples: Sequence[ItsExample], weights: Mapping[str, float]) -> dict[str, float]:
        distinct = {tuple(choices.keys): choices for choices in map(self.choices_of, examples)}
        by_key: dict[str, float] = {}
        for label, weight in weights.items():
            keys = [key for choices in distinct.values() for key in choices.matches(label)]
            known = dict.fromkeys(key for listed in distinct for key in listed)
            require(keys, f"{label!r} is no class; there are {some_of(known)}")
            by_key |= dict.fromkeys(keys, require_number(f"that of {label!r}", weight, allow_zero=True, most=HEAVIEST))
        return by_key

    def answer_name(self, example: ItsExample, choice: int) -> str:
        return self.choices_of(example).keys[choice]

    def is_plain_no(self, example: ItsExample, choice: int) -> bool:
        choices = self.choices_of(example)
        return choices.are_yes_and_no and choices.keys[choice] in choices.matches(False)


def with_fitting_classes(rows: Rows, choices: Choices) -> Rows:
    """A `ClassLabel` gives its names, unless only its numbers fit the choices."""
    numbers = {name: number for number, name in enumerate(rows.classes)}
    if all(map(choices.matches, numbers)) or not all(map(choices.matches, numbers.values())):
        return rows
    taken = some_of(f"{name} as {choices.key(number)}" for name, number in numbers.items())
    cause = f"the ClassLabel's names are not {choices.called}, so its numbers are used"
    warnings.warn(f"{rows.name}: {cause}: {taken}", stacklevel=2)

    def numbered(record: Record) -> Record:
        number, row = record
        has_name = isinstance(row, dict) and row.get("label") in numbers
        return Record(number, row | {"label": numbers[row["label"]]}) if has_name else record

    return rows._replace(records=list(map(numbered, rows.records)), classes=())


def check_split(row: Fields, purpose: Purpose) -> None:
    split = row.get("split", "train")
    is_allowed = purpose != "train" or str(split).lower() == "train"
    require(is_allowed, f"its split is {split!r}; train only on 'train' rows")
