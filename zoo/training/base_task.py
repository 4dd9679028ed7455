"""What training needs to know of a kind of model."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Generic, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from refzoo.models.heads import real_tokens
from refzoo.ops.errors import RefzooError

from ..batching import pad_right
from ..model import AnyModel
from .balance import Routing, balanced_config, router_logits, summed_routing
from .data_files import Data

Batch = dict[str, Tensor]
Purpose = Literal["train", "evaluate", "run"]  # Rows that are only run need no labels.


class Example(Protocol):
    """One sequence or question of a data file, checked and tokenized."""

    @property
    def place(self) -> str:
        """Where it stands in the data, for messages."""

    @property
    def size(self) -> int:
        """About how many tokens it takes in a batch."""

    @property
    def weight(self) -> int:
        """How many terms it adds to the mean loss."""

    @property
    def identity(self) -> object:
        """All that it teaches. A run's name hashes the `repr` of this, so that must never change."""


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


ItsModel = TypeVar("ItsModel", bound=AnyModel)
ItsExample = TypeVar("ItsExample", bound=Example)


class Task(Generic[ItsModel, ItsExample]):
    """`read` checks a data file and gives examples, `batch` pads some of them, and `loss` is their mean loss."""

    aliases: ClassVar[tuple[str, ...]] = ()  # what else users call the task
    options: ClassVar[tuple[str, ...]] = ()  # what the constructor takes after the model
    converts: ClassVar[tuple[str, ...]] = ()  # the other tasks whose models `starting_point` takes
    unit: ClassVar[str] = "rows"  # what messages call its examples

    def __init__(self, model: ItsModel) -> None:
        self.model = model

    @classmethod
    def starting_point(cls, model: AnyModel, data: Data) -> Start:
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
        raise NotImplementedError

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
        raise NotImplementedError

    def change(self, example: ItsExample, index: int, before: int, after: int) -> dict[str, str]:
        """Describes an answer that differs between two models."""
        raise NotImplementedError

    def with_states(self, examples: Sequence[ItsExample]) -> list[ItsExample]:
        """The examples for training the head alone. A task may add the backbone's output, so that it runs once."""
        return list(examples)

    def held_out(self, data: Data) -> list[ItsExample]:
        """Reads the rows for `fit_temperatures`."""
        raise self._has_no_temperatures()

    def fit_temperatures(self, examples: Sequence[ItsExample]) -> dict[str, float]:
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


AnyTask = Task[AnyModel, Example]
