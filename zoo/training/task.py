"""What training needs to know of a kind of model."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from .data_files import Data

Batch = dict[str, Tensor]


class Task:
    """`read` checks a data file and gives examples, `batch` pads some of them, and `loss` is their mean loss.

    An example has `place`, for messages; `size`, about its tokens; `weight`, the terms it adds to the mean;
    and `identity`, all that it teaches.
    """

    frozen: ClassVar[tuple[str, ...]] = ()  # patterns of modules that are never trained

    def __init__(self, model: Any) -> None:
        self.model = model

    def read(self, data: Data, purpose: str = "train") -> list[Any]:
        """`purpose` is "train", "evaluate", or "run", which needs no labels."""
        raise NotImplementedError

    def batch(self, examples: Sequence[Any]) -> Batch:
        raise NotImplementedError

    def loss(self, module: Any, batch: Batch) -> Tensor:
        raise NotImplementedError

    def probabilities(self, example: Any) -> Tensor:
        """[weight, choices]: the model's distribution at each of the example's scored places."""
        raise NotImplementedError

    def measure(self, examples: Sequence[Any]) -> dict[str, Any]:
        raise NotImplementedError

    def change(self, example: Any, index: int, before: int, after: int) -> dict[str, Any]:
        """Describes an answer that differs between two models."""
        raise NotImplementedError

    def asked(self) -> dict[str, Any]:
        """What was assumed in reading the rows, for the result to show."""
        return {}

    def trained_on(self, examples: Sequence[Any]) -> list[Any]:
        """Those that the model's metadata says it was trained on."""
        return []

    def notes(self, examples: Sequence[Any]) -> dict[str, Any]:
        """What a checkpoint trained on these should remember, as metadata."""
        return {}
