"""A LoRA adapter as its file has it, and how it is fitted to the weights of a base."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from refzoo.ops.errors import require

from .containers.stored import Stored
from .tables import Row

BASE_FINGERPRINT = "base_fingerprint"  # in the metadata of an adapter that refzoo wrote on a local base


class BaseName(NamedTuple):
    """Where an adapter's base is."""

    source: str
    revision: str | None = None


class Factor(NamedTuple):
    stored: Stored
    transposed: bool = False  # as an embedding's factors may be
    columns: range | None = None  # where the tensor holds several experts' factors side by side

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored.shape if self.columns is None else (self.stored.shape[0], len(self.columns))
        return shape[::-1] if self.transposed else shape

    def read(self, device: torch.device) -> Tensor:
        values = self.stored.read(torch.float32, device)
        if self.columns is not None:
            values = values[:, self.columns]
        return values.T if self.transposed else values


class LowRank(NamedTuple):
    """What is added to one weight [rows, columns]: scale · up [rows, r] · down [r, columns]."""

    up: Factor
    down: Factor
    scale: float

    @property
    def nbytes(self) -> int:
        return (prod(self.up.shape) + prod(self.down.shape)) * torch.float32.itemsize

    def added_to(self, weight: Tensor) -> Tensor:
        return torch.addmm(weight, self.up.read(weight.device), self.down.read(weight.device), alpha=self.scale)


@dataclass(frozen=True)
class Adapter:
    updates: Mapping[str, LowRank]  # by the name that `row` gives the weight
    row: Callable[[str], Row] = Row
    replaced: Mapping[str, Stored] = field(default_factory=dict)  # whole tensors in the base's place, by our names
    skipped: Mapping[str, int] = field(default_factory=dict)  # as in `Weights`
    targets: Callable[[str], bool] | None = None  # whether its settings promise an update for our module

    @property
    def tensors(self) -> list[Stored]:
        factors = [factor.stored for update in self.updates.values() for factor in (update.up, update.down)]
        return [*factors, *self.replaced.values()]

    def changes(self, name: str) -> bool:
        return name in self.replaced or self.row(name).name in self.updates

    def fit(self, module: nn.Module) -> dict[str, LowRank]:
        """The updates by our names and in our layout. Each must be for a plain matrix of its own shape."""
        require(self.updates or self.replaced, "the adapter has no tensor for this model")
        fitted = {}
        missed = []
        left = dict(self.updates)
        for path, layer in module.named_modules():
            if not isinstance(layer, nn.Linear | nn.Embedding):
                continue
            name, transform, _ = self.row(f"{path}.weight")
            if name not in left:
                if self.targets and self.targets(path) and f"{path}.weight" not in self.replaced:
                    missed.append(path)
                continue
            up, down, scale = left.pop(name)
            rows, columns = layer.weight.shape
            rank = down.shape[0]
            sizes = f"{list(up.shape)} and {list(down.shape)}, which do not fit the base's [{rows}, {columns}]"
            require((up.shape, down.shape) == ((rows, rank), (rank, columns)), f"the factors of {name} are {sizes}")
            # Where a file reorders a weight's rows or columns, it reorders those of its factors too.
            reordered = transform.read(up.stored, (rows, columns))
            require(not reordered.convert, f"{name} is stored as a function of its values, and cannot take an adapter")
            up = up._replace(stored=replace(up.stored, row_order=reordered.row_order))
            down = down._replace(stored=replace(down.stored, column_order=reordered.column_order))
            fitted[f"{path}.weight"] = LowRank(up, down, scale)
        cause = f"the base has no linear layer or embedding for {len(left)} of the adapter's updates"
        require(not left, f"{cause}: {'; '.join(list(left)[:5])}")
        if missed:
            cause = f"the adapter targets {len(missed)} of the base's layers for which it has no update"
            warnings.warn(f"{cause}, so this may be the wrong base: {'; '.join(missed[:5])}", stacklevel=2)
        return fitted


class Factors(NamedTuple):
    """As `LowRank`, in memory."""

    up: Tensor
    down: Tensor
    scale: float

    def added_to(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down * self.scale


class TrainedAdapter(NamedTuple):
    """A LoRA that is to be written."""

    factors: Mapping[str, Factors]  # by the paths of our modules
    rank: int
    alpha: float
    dropout: float
    base: BaseName


def pair_up(
    ups: Mapping[str, Factor], downs: Mapping[str, Factor], scale: Callable[[str, int], float]
) -> dict[str, LowRank]:
    """`scale` is given a weight's name and its rank."""
    alone = sorted(ups.keys() ^ downs.keys())
    require(not alone, f"the adapter has only one of the two factors of {'; '.join(alone[:5])}")
    for factor in (*ups.values(), *downs.values()):
        stored = factor.stored
        require(len(stored.shape) == 2 and stored.numel and stored.is_float, f"{stored.name} is not a matrix of floats")
    return {name: LowRank(up, downs[name], scale(name, downs[name].shape[0])) for name, up in ups.items()}
