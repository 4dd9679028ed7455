"""What training needs to know of a kind of model."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Generic, Literal, Protocol, TypeVar

from torch import Tensor, nn

from refzoo.ops.errors import RefzooError

from ..model import AnyModel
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


ItsModel = TypeVar("ItsModel", bound=AnyModel)
ItsExample = TypeVar("ItsExample", bound=Example)


class Task(Generic[ItsModel, ItsExample]):
    """`read` checks a data file and gives examples, `batch` pads some of them, and `loss` is their mean loss."""

    aliases: ClassVar[tuple[str, ...]] = ()  # what else users call the task
    options: ClassVar[tuple[str, ...]] = ()  # what the constructor takes after the model
    converts: ClassVar[tuple[str, ...]] = ()  # the other tasks whose models `starting_point` takes

    def __init__(self, model: ItsModel) -> None:
        self.model = model

    @classmethod
    def starting_point(cls, model: AnyModel) -> AnyModel:
        """The model that fine-tuning starts from. `model` is a working copy, so it may be changed."""
        return model

    @property
    def head(self) -> nn.Module | None:
        """The part that every method trains in full, at a learning rate of its own."""
        return None

    @property
    def frozen(self) -> tuple[str, ...]:
        """The paths of the modules that are never trained."""
        return ()

    def read(self, data: Data, purpose: Purpose = "train") -> list[ItsExample]:
        raise NotImplementedError

    def batch(self, examples: Sequence[ItsExample]) -> Batch:
        raise NotImplementedError

    def loss(self, module: nn.Module, batch: Batch) -> Tensor:
        raise NotImplementedError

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
