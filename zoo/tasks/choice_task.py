"""The base of the tasks whose models choose among named answers: decisions and classifiers."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from refzoo.arguments import require_number
from refzoo.batching import sorted_batches
from refzoo.data.fields import HEAVIEST, SECOND_TEXTS
from refzoo.data.records import Record
from refzoo.data.rows import Data, Rows, read_rows, some_of
from refzoo.loaders.progress import progress
from refzoo.ops.errors import blame, require

from .base_task import Batch, ClassWeights, Example, ItsModel, Purpose, TrainingTask, with_any_weight
from .labels import Choices, as_number, scale_numbers
from .losses import decision_loss


class Asked(NamedTuple):
    """Which question of a decision model was answered. Each has classes of its own."""

    id: str = ""
    type: str = ""
    instructions: str = ""


class Judged(NamedTuple):
    """The answer of a decision model or a classifier, beside its label."""

    keys: list[str]
    target: list[float]
    log_p: Tensor
    reordered_log_p: Tensor | None = None  # with the options in reverse order in the prompt, and put back here
    place: str = ""
    asked: Asked = Asked()

    @property
    def answer(self) -> str:
        return self.keys[int(self.log_p.argmax())]

    @property
    def label(self) -> str:
        """Where a soft label ties, each of its best options is right."""
        highest = max(self.target)
        if self.target[int(self.log_p.argmax())] == highest:
            return self.answer
        return self.keys[self.target.index(highest)]

    @property
    def is_right(self) -> bool:
        return self.answer == self.label

    @property
    def top_probability(self) -> float:
        return float(self.log_p.max().exp())

    @property
    def log_loss(self) -> float:
        return float(-self.log_p.new_tensor(self.target) @ self.log_p)

    @property
    def brier(self) -> float:
        return float((self.log_p.exp() - self.log_p.new_tensor(self.target)).square().sum())

    def probabilities(self) -> dict[str, float]:
        return dict(zip(self.keys, self.log_p.exp().tolist(), strict=True))

    @property
    def flips(self) -> bool:
        return self.reordered_log_p is not None and bool(self.log_p.argmax() != self.reordered_log_p.argmax())


@dataclass(frozen=True)
class ChoiceExample(Example):
    choices: Choices
    target: list[float]  # a probability for each choice; zeros in a row that is only run and has no label


ItsExample = TypeVar("ItsExample", bound=ChoiceExample)


class ChoiceTask(TrainingTask[ItsModel, ItsExample, Judged]):
    shapes = (("text", "label"),)
    telling_fields = (*SECOND_TEXTS, "context", "input", "instruction")
    telling_advice = "join it to the text"

    def answer_logits(self, module: nn.Module, batch: Batch) -> Tensor:
        """[B, answers], with −inf on padding."""
        raise NotImplementedError

    def rows(self, data: Data, purpose: Purpose) -> Rows:
        return read_rows(data, self.shapes if self.needs_labels(purpose) else [["text"]], self.reading)

    def needs_labels(self, purpose: Purpose) -> bool:
        return purpose != "run" and self.teacher is None

    def own_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        logits = self.answer_logits(module, batch)
        return self._plain_loss(logits, batch) if self.teacher else self.label_loss(logits, batch)

    def label_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        return self._plain_loss(logits, batch)

    def _plain_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The cross-entropy with the labels, or the KL from the teacher, whose predictions are then the targets."""
        targets = batch["targets"]
        if self.teacher:
            return decision_loss(logits, torch.zeros_like(targets), targets, brier=0, weights=batch.get("weights"))
        return decision_loss(logits, targets, brier=0, weights=batch.get("weights"))

    def states_added(self, examples: Sequence[ItsExample]) -> Iterable[ItsExample]:
        """Runs the backbone on one batch, and keeps the hidden states that the head reads."""
        raise NotImplementedError

    @torch.no_grad()
    def with_states(self, examples: Sequence[ItsExample], shuffler: random.Random | None = None) -> list[ItsExample]:
        parts = list(sorted_batches([example.size for example in examples]))
        kept: dict[int, ItsExample] = {}
        for part in progress("Running the backbone", "batches", parts):
            kept.update(zip(part, self.states_added([examples[index] for index in part]), strict=True))
        return [kept[index] for index in range(len(examples))]

    def validate(self, batch: Batch) -> dict[str, float]:
        logits = self.answer_logits(self.model.module, batch)
        targets = batch["targets"]
        is_right = targets.gather(1, logits.argmax(1, keepdim=True))[:, 0] == targets.amax(1)
        return {"loss": float(self._plain_loss(logits, batch)), "accuracy": float(is_right.double().mean())}

    def with_class_weights(self, examples: Sequence[ItsExample], weights: ClassWeights) -> list[ItsExample]:
        """A soft label takes the mean of its classes' weights."""
        with blame("class_weights"):
            by_key = self._balanced(examples) if weights == "balanced" else self._named(examples, weights)
        weighed = []
        for example in examples:
            shares = zip(example.choices.keys, example.target, strict=True)
            weight = math.fsum(share * by_key.get(key, 1) for key, share in shares)
            weighed.append(replace(example, importance=example.importance * weight))
        return with_any_weight(weighed, "class_weights")

    def _balanced(self, examples: Sequence[ItsExample]) -> dict[str, float]:
        """Gives every class the same total weight."""
        totals: dict[str, float] = defaultdict(float)
        for example in examples:
            for key, share in zip(example.choices.keys, example.target, strict=True):
                if share:
                    totals[key] += share * example.importance
        mean = math.fsum(totals.values()) / len(totals)
        return {key: mean / total for key, total in totals.items()}

    def _named(self, examples: Sequence[ItsExample], weights: Mapping[str, float]) -> dict[str, float]:
        distinct = {(*choices.keys, *choices.levels): choices for choices in (each.choices for each in examples)}
        by_key: dict[str, float] = {}
        for label, weight in weights.items():
            keys = [choices.key(label) for choices in distinct.values() if choices.matches(label)]
            known = dict.fromkeys(key for choices in distinct.values() for key in choices.keys)
            require(keys, f"{label!r} is no class; there are {some_of(known)}")
            checked = require_number(f"the weight of {label!r}", weight, allow_zero=True, most=HEAVIEST)
            by_key |= dict.fromkeys(keys, checked)
        return by_key

    def answer_name(self, example: ItsExample, choice: int) -> str:
        return example.choices.keys[choice]

    def is_plain_no(self, example: ItsExample, choice: int) -> bool:
        return example.choices.are_yes_and_no and example.choices.keys[choice] in example.choices.matches(False)


def with_fitting_classes(rows: Rows, choices: Choices) -> Rows:
    """Matches a `ClassLabel` column to the choices by name, or by position if the choices are only numbered."""
    unknown = [name for name in rows.classes if not choices.matches(name)]
    if not unknown:
        return rows
    count = len(choices.keys)
    is_a_scale = len(scale_numbers(rows.classes)) == count
    shares_no_name = len(unknown) == len(rows.classes)
    # The order of other names, such as high, low and medium, need not be that of a score's levels.
    is_in_order = is_a_scale or (shares_no_name and len(unknown) == count and not choices.levels)
    if not (choices.are_numbered and is_in_order):
        has_numbers = any(as_number(name) is not None for name in rows.classes)  # They would be taken for indices.
        cause = f"the ClassLabel's names {some_of(unknown)} are not among {choices.called}: {some_of(choices.keys)}"
        advice = "rename them, or cast the column to integers if its order is the same"
        require(not shares_no_name and not has_numbers, f"{rows.name}: {cause}; {advice}")
        return rows
    labels = [name for name, _ in choices.levels] or choices.keys
    by_position = dict(zip(rows.classes, labels, strict=False))

    def numbered(record: Record) -> Record:
        number, row = record
        has_name = isinstance(row, dict) and row.get("label") in by_position
        return Record(number, row | {"label": by_position[row["label"]]}) if has_name else record

    return rows._replace(records=list(map(numbered, rows.records)), classes=())
