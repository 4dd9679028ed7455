"""A task turns the rows of a data file into examples, batches, losses and verdicts, for one kind of model."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import ClassVar, Generic, Literal, NamedTuple, Self, TypeVar, cast

import torch
from torch import Tensor, nn

from refzoo.batching import pad_right
from refzoo.data.fields import HEAVIEST, Fields
from refzoo.data.rows import Data, Reading, Rows, read_rows, some_of
from refzoo.data.tables import Shapes
from refzoo.model import AnyModel
from refzoo.models import backbone_of
from refzoo.models.decoder import ExpertsConfig
from refzoo.models.heads import real_tokens
from refzoo.ops.errors import RefzooError, require
from refzoo.watching import Prompts, router_logits, running

from .losses import Routing, summed_routing
from .trained_rows import read_record

Batch = dict[str, Tensor]
Loss = Callable[[nn.Module, Batch], Tensor]
Purpose = Literal["train", "validate", "evaluate", "run"]  # Rows that are only run need no labels.
ClassWeights = Mapping[str, float] | Literal["balanced"]


@dataclass(frozen=True)
class Example:
    """One sequence or question of a data file, checked and tokenized."""

    place: str  # for messages, such as "line 3"
    _: KW_ONLY
    importance: float = 1.0  # the row's `weight`, times that of its class

    @property
    def size(self) -> int:
        """About how many tokens it takes in a batch."""
        raise NotImplementedError

    @property
    def loss_terms(self) -> int:
        """How many terms it adds to the mean loss."""
        return 1

    def shortened(self, loss_terms: int) -> Self:
        """Its start, with at most that many terms."""
        return self

    @property
    def identity(self) -> object:
        """Its inputs and targets. A checkpoint's name hashes the `repr` of this, so that must never change."""
        return self._content if self.importance == 1 else (self._content, float(self.importance))

    @property
    def _content(self) -> object:
        raise NotImplementedError


class Outcome(NamedTuple):
    """The result of one batch's forward pass."""

    own_loss: Tensor
    routing: Routing | None  # None where there is no balance loss


def padded_ids(rows: Sequence[Sequence[int]], device: torch.device) -> Batch:
    """`ids` [B, T], and `real` [B, T], which is False on the padding."""
    ids = pad_right(rows, 0, device)
    lengths = torch.tensor([len(row) for row in rows], device=device)
    return {"ids": ids, "real": real_tokens(ids, lengths)}


def as_prompts(batch: Batch) -> AbstractContextManager[None]:
    """Tells a patch where each sequence ends. A head that was added after the patch has no hook to say so."""
    return running(Prompts.of(batch["real"].sum(1).tolist()))


def importances(examples: Sequence[Example], device: torch.device) -> Batch:
    """`weights` [B], where they are not all 1."""
    weights = [example.importance for example in examples]
    return {} if set(weights) == {1} else {"weights": torch.tensor(weights, dtype=torch.float32, device=device)}


ItsModel = TypeVar("ItsModel", bound=AnyModel)
ItsVerdict = TypeVar("ItsVerdict")  # what `judge` finds for one example
ItsExample = TypeVar("ItsExample", bound=Example)


class TrainingTask(Generic[ItsModel, ItsExample, ItsVerdict]):
    """`read` checks a data file and gives examples, `batch` pads some of them, and `loss` is their mean loss."""

    options: ClassVar[tuple[str, ...]] = ()  # what the constructor takes after the model
    unit: ClassVar[str] = "rows"  # what messages call its examples
    shapes: ClassVar[Shapes]  # the sets of fields by which a table's header is recognised
    # These would change the result, so a row that has one is refused unless the task reads it.
    telling_fields: ClassVar[tuple[str, ...]]
    telling_advice: ClassVar[str]
    reading = Reading()
    teacher: Self | None = None  # With one, the loss is the KL from its predictions, and rows need no labels.

    def __init__(self, model: ItsModel) -> None:
        self.model = model

    @property
    def head(self) -> nn.Module | None:
        """The part that every method trains in full, at a learning rate of its own."""
        return None

    @property
    def frozen(self) -> tuple[str, ...]:
        """The paths of the modules that are never trained."""
        return ()

    def read(self, data: Data, purpose: Purpose = "train") -> list[ItsExample]:
        rows = self.rows(data, purpose)
        splits: set[str] = set()
        examples = rows.parse(partial(self._checked_examples, purpose=purpose, splits=splits))
        mixed = f"{rows.name}: the rows are of the splits {some_of(sorted(splits))}"
        require(len(splits) < 2, f"{mixed}; give those of one, or leave that field out with --column split=")
        return with_any_weight(examples, rows.name)

    def rows(self, data: Data, purpose: Purpose) -> Rows:
        return read_rows(data, self.shapes, self.reading)

    def _checked_examples(self, row: Fields, place: str, purpose: Purpose, splits: set[str]) -> list[ItsExample]:
        if "split" in row:
            split = str(row["split"]).strip().lower()
            splits.add(split)
            advice = "train only on 'train' rows, or leave that field out with --column split="
            require(purpose != "train" or split.startswith("train"), f"its split is {split!r}; {advice}")
        examples = list(self.examples(row, place, purpose))
        row.refuse_unused(self.telling_fields, self.telling_advice)
        if purpose == "train" and "weight" in row:
            weight = row.number("weight", 1, most=HEAVIEST)
            return [replace(example, importance=weight) for example in examples]
        return examples

    def examples(self, row: Fields, place: str, purpose: Purpose) -> Iterable[ItsExample]:
        raise NotImplementedError

    def with_class_weights(self, examples: Sequence[ItsExample], weights: ClassWeights) -> list[ItsExample]:
        raise RefzooError(f"class_weights is for decisions and classifiers, and this is a {self.model.task} model")

    def learn_from(self, teacher: Self) -> None:
        """Refuses a teacher whose predictions are not over the same answers."""
        self.teacher = teacher

    def taught(self, examples: Sequence[ItsExample]) -> list[ItsExample]:
        """The examples with the teacher's predictions, where those are small enough to keep."""
        return list(examples)

    def shuffled(self, example: ItsExample, shuffler: random.Random) -> ItsExample:
        """The example with its options in another order."""
        return example

    def batch(self, examples: Sequence[ItsExample]) -> Batch:
        raise NotImplementedError

    def loss(self, module: nn.Module, batch: Batch) -> Tensor:
        """The task's own loss, and in a model with experts the balance loss times its coefficient."""
        own_loss, routing = self.run(module, batch)
        if routing is None:
            return own_loss
        return own_loss + self.balance_weight * routing.balance_loss()

    def own_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        raise NotImplementedError

    def validate(self, batch: Batch) -> dict[str, float]:
        """The batch's mean `loss`, as `evaluate` defines it, and any other mean that comes at no cost."""
        return {"loss": float(self.own_loss(self.model.module, batch))}

    @property
    def balance_weight(self) -> float:
        backbone = backbone_of(self.model.config)
        return backbone.router_aux_loss_coef if isinstance(backbone, ExpertsConfig) else 0.0

    def run(self, module: nn.Module, batch: Batch, loss: Loss | None = None) -> Outcome:
        """`loss` takes the place of the task's own."""
        loss = loss or self.own_loss
        if not self.balance_weight:
            return Outcome(loss(module, batch), None)
        with router_logits(module) as logits:
            own_loss = loss(module, batch)
        if not logits:  # Only the head has run, or no layer is sparse.
            return Outcome(own_loss, None)
        used = cast(ExpertsConfig, backbone_of(self.model.config)).num_experts_per_tok
        return Outcome(own_loss, summed_routing(logits, used, batch.get("real")))

    def probabilities(self, example: ItsExample) -> Tensor:
        """[loss_terms, choices]: the model's distribution at each of the example's scored places."""
        raise NotImplementedError

    def judge(self, examples: Sequence[ItsExample]) -> list[ItsVerdict]:
        raise NotImplementedError

    def answer_name(self, example: ItsExample, choice: int) -> str:
        raise NotImplementedError

    def is_plain_no(self, example: ItsExample, choice: int) -> bool:
        """Whether this is the "no" of a yes-or-no question. A threshold applies only to its "yes"."""
        return False

    def with_states(self, examples: Sequence[ItsExample], shuffler: random.Random | None = None) -> list[ItsExample]:
        """The examples for training the head alone, with the backbone's output. `shuffler` is for their options."""
        return list(examples)

    def check_before_lora(self, examples: Sequence[ItsExample]) -> None:
        """Warns of what LoRA cannot learn from these examples."""

    def asked(self) -> dict[str, object]:
        """What was assumed in reading the rows, for the result to show."""
        return {}

    def fingerprints(self, example: ItsExample) -> Sequence[str]:
        """Training records the first. The example counts as trained on if the record has any of them."""
        raise NotImplementedError

    @cached_property
    def trained_rows(self) -> set[str]:
        return read_record(self.model)

    def trained_on(self, examples: Sequence[ItsExample]) -> list[ItsExample]:
        return [example for example in examples if self.trained_rows.intersection(self.fingerprints(example))]


AnyTask = TrainingTask[AnyModel, Example, object]


def with_any_weight(examples: Sequence[ItsExample], name: str) -> list[ItsExample]:
    """Drops the examples whose weight is 0."""
    kept = [example for example in examples if example.importance]
    require(kept, f"{name}: every row has the weight 0")
    return kept


def row_text(row: Fields) -> str:
    text = row["text"]
    require(isinstance(text, str) and text.strip(), "text must be a string that is not empty")
    return str(text)
