"""What training needs to know of a kind of model."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import ClassVar, Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from refzoo.models.heads import real_tokens
from refzoo.ops.errors import RefzooError, require

from ..batching import pad_right
from ..model import AnyModel
from .balance import Routing, balanced_config, router_logits, summed_routing
from .data_files import Data, Rows, read_rows
from .fields import HEAVIEST, Columns, Fields
from .tables import Shapes

Batch = dict[str, Tensor]
Purpose = Literal["train", "validate", "evaluate", "run"]  # Rows that are only run need no labels.
ClassWeights = Mapping[str, float] | Literal["balanced"]


@dataclass(frozen=True)
class Example:
    """One sequence or question of a data file, checked and tokenized."""

    place: str  # where it stands in the data, for messages
    _: KW_ONLY
    importance: float = 1.0  # the row's `weight`, times that of its class

    @property
    def size(self) -> int:
        """About how many tokens it takes in a batch."""
        raise NotImplementedError

    @property
    def weight(self) -> int:
        """How many terms it adds to the mean loss."""
        return 1

    @property
    def identity(self) -> object:
        """All that it teaches. A run's name hashes the `repr` of this, so that must never change."""
        return self._content if self.importance == 1 else (self._content, float(self.importance))

    @property
    def _content(self) -> object:
        raise NotImplementedError


class Start(NamedTuple):
    """What fine-tuning starts from."""

    model: AnyModel
    data: Data  # A task that had to look at the rows hands them on, since a pipe or a generator gives them only once.


class Outcome(NamedTuple):
    """Of one batch."""

    own_loss: Tensor
    routing: Routing | None  # None where there is no balance loss


def padded_ids(rows: Sequence[Sequence[int]], device: torch.device) -> Batch:
    """`ids` [B, T], and `real` [B, T], which is False on the padding."""
    ids = pad_right(rows, 0, device)
    lengths = torch.tensor([len(row) for row in rows], device=device)
    return {"ids": ids, "real": real_tokens(ids, lengths)}


def importances(examples: Sequence[Example], device: torch.device) -> Batch:
    """`weights` [B], where they are not all 1."""
    weights = [example.importance for example in examples]
    return {} if set(weights) == {1} else {"weights": torch.tensor(weights, dtype=torch.float32, device=device)}


ItsModel = TypeVar("ItsModel", bound=AnyModel)
ItsVerdict = TypeVar("ItsVerdict")  # what evaluation finds for one example
ItsExample = TypeVar("ItsExample", bound=Example)


class Task(Generic[ItsModel, ItsExample, ItsVerdict]):
    """`read` checks a data file and gives examples, `batch` pads some of them, and `loss` is their mean loss."""

    aliases: ClassVar[tuple[str, ...]] = ()  # what else users call the task
    options: ClassVar[tuple[str, ...]] = ()  # what the constructor takes after the model
    converts: ClassVar[tuple[str, ...]] = ()  # the other tasks whose models `starting_point` takes
    unit: ClassVar[str] = "rows"  # what messages call its examples
    shapes: ClassVar[Shapes]  # what a table's header is known by
    columns: Columns | None = None

    def __init__(self, model: ItsModel) -> None:
        self.model = model

    @classmethod
    def starting_point(cls, model: AnyModel, data: Data, columns: Columns | None = None) -> Start:
        """`model` is a working copy, so it may be changed."""
        return Start(model, data)

    @property
    def head(self) -> nn.Module | None:
        """The part that every method trains in full, at a learning rate of its own."""
        return None

    @property
    def frozen(self) -> tuple[str, ...]:
        """The paths of the modules that are never trained."""
        return ()

    @property
    def labels(self) -> list[str]:
        """The names of the model's outputs, where the model has names for them."""
        return []

    def read(self, data: Data, purpose: Purpose = "train") -> list[ItsExample]:
        rows = self.rows(data, purpose)
        examples = rows.parse(partial(self._weighed_examples, purpose=purpose))
        return with_any_weight(examples, rows.name)

    def rows(self, data: Data, purpose: Purpose) -> Rows:
        return read_rows(data, self.shapes, self.columns)

    def _weighed_examples(self, row: Fields, place: str, purpose: Purpose) -> list[ItsExample]:
        examples = list(self.examples(row, place, purpose))
        if purpose == "train" and "weight" in row:
            try:
                weight = row.number("weight", 1, most=HEAVIEST)
            except RefzooError as error:
                raise RefzooError(f"{error}; if that field is not to weigh the loss, rename it") from None
            return [replace(example, importance=weight) for example in examples]
        return examples

    def examples(self, row: Fields, place: str, purpose: Purpose) -> Iterable[ItsExample]:
        raise NotImplementedError

    def with_class_weights(self, examples: Sequence[ItsExample], weights: ClassWeights) -> list[ItsExample]:
        raise RefzooError(f"class_weights is for decisions and classifiers, and this is a {self.model.task} model")

    def check_shuffling(self, examples: Sequence[ItsExample]) -> None:
        """Refuses, or warns, where there are no options to shuffle."""
        raise RefzooError(f"shuffle_options is for decisions, and this is a {self.model.task} model")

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
        config = balanced_config(self.model.config)
        return config.router_aux_loss_coef if config else 0.0

    def run(self, module: nn.Module, batch: Batch) -> Outcome:
        config = balanced_config(self.model.config)
        if config is None:
            return Outcome(self.own_loss(module, batch), None)
        with router_logits(module) as logits:
            own_loss = self.own_loss(module, batch)
        if not logits:  # Only the head has run, or no layer is sparse.
            return Outcome(own_loss, None)
        return Outcome(own_loss, summed_routing(logits, config.num_experts_per_tok, batch.get("real")))

    def probabilities(self, example: ItsExample) -> Tensor:
        """[weight, choices]: the model's distribution at each of the example's scored places."""
        raise NotImplementedError

    def measure(self, examples: Sequence[ItsExample]) -> Mapping[str, object]:
        return self.summarise(self.judge(examples))

    def judge(self, examples: Sequence[ItsExample]) -> list[ItsVerdict]:
        raise NotImplementedError

    def summarise(self, judged: Sequence[ItsVerdict]) -> Mapping[str, object]:
        raise NotImplementedError

    def answer_place(self, example: ItsExample, index: int) -> str:
        """Where the example's answer of this index stands, for messages."""
        return example.place

    def answer_name(self, example: ItsExample, choice: int) -> str:
        raise NotImplementedError

    def is_plain_no(self, example: ItsExample, choice: int) -> bool:
        """Whether this is the no of a yes or no, for which users set no threshold."""
        return False

    def with_states(self, examples: Sequence[ItsExample], shuffler: random.Random | None = None) -> list[ItsExample]:
        """The examples for training the head alone, with the backbone's output. `shuffler` is for their options."""
        return list(examples)

    def held_out(self, data: Data) -> list[ItsExample]:
        """Reads the rows for `fit_temperatures`."""
        raise self._has_no_temperatures()

    def fit_temperatures(self, examples: Sequence[ItsExample]) -> Mapping[str, object]:
        raise self._has_no_temperatures()

    def _has_no_temperatures(self) -> RefzooError:
        return RefzooError(f"temperatures are for decision models, and this is a {self.model.task} model")

    def asked(self) -> dict[str, object]:
        """What was assumed in reading the rows, for the result to show."""
        return {}

    def trained_on(self, examples: Sequence[ItsExample]) -> list[ItsExample]:
        """Those that the model's metadata says it was trained on."""
        return []

    def notes(self, examples: Sequence[ItsExample]) -> dict[str, object]:
        """What a checkpoint trained on these should remember, as metadata."""
        return {}


AnyTask = Task[AnyModel, Example, object]


def with_any_weight(examples: Sequence[ItsExample], name: str) -> list[ItsExample]:
    """An example that weighs nothing is left out."""
    kept = [example for example in examples if example.importance]
    require(kept, f"{name}: every row has the weight 0")
    return kept
