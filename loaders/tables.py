"""Tables from our tensors to a file's. One table drives both reading and writing."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from refzoo.ops.errors import RefzooError

from .containers.stored import Stored

Shape = tuple[int, ...]
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


class Transform:
    """How a file's tensor differs from ours. `read` and `write` undo each other. This base class changes nothing."""

    def shape_in_file(self, shape: Shape) -> Shape:
        return shape

    def read(self, stored: Stored, shape: Shape) -> Stored:
        """The file's tensor as ours, of `shape`. No value is read yet."""
        return stored

    def write(self, values: Tensor) -> Tensor:
        return values

    def write_factors(self, up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        """Factors of `write(up @ down)`."""
        if type(self) is not Transform:
            raise RefzooError("the file stores this weight in a form that cannot take an adapter")
        return up, down


@dataclass(frozen=True)
class ReorderedRows(Transform):
    """Of n rows, our row i is the file's row `order(n)[i]`. Such a matrix can stay packed."""

    order: Callable[[int], Tensor]

    def read(self, stored: Stored, shape: Shape) -> Stored:
        return replace(stored, row_order=self.order(shape[0]))

    def write(self, values: Tensor) -> Tensor:
        return values.cpu()[self.order(len(values)).argsort()]

    def write_factors(self, up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        return self.write(up), down


@dataclass(frozen=True)
class ReorderedColumns(Transform):
    """The same for columns. A packed matrix keeps the file's order, since its blocks run along the rows."""

    order: Callable[[int], Tensor]

    def read(self, stored: Stored, shape: Shape) -> Stored:
        return replace(stored, column_order=self.order(shape[1]))

    def write(self, values: Tensor) -> Tensor:
        return values.cpu()[:, self.order(values.shape[1]).argsort()]

    def write_factors(self, up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        return up, self.write(down)


class Squeezed(Transform):
    """The file leaves out our second axis, whose length is 1."""

    def shape_in_file(self, shape: Shape) -> Shape:
        return (shape[0], *shape[2:])

    def read(self, stored: Stored, shape: Shape) -> Stored:
        return replace(stored, shape=shape)

    def write(self, values: Tensor) -> Tensor:
        return values.squeeze(1)


@dataclass(frozen=True)
class OtherValues(Transform):
    """The file holds a function of our values. Both directions work in float32, and the tensor is never packed."""

    from_file: Callable[[Tensor], Tensor]
    to_file: Callable[[Tensor], Tensor]

    def read(self, stored: Stored, shape: Shape) -> Stored:
        return replace(stored, convert=self.from_file)

    def write(self, values: Tensor) -> Tensor:
        return self.to_file(values.float())


@dataclass(frozen=True)
class InTurn(Transform):
    """Two transforms of different kinds, in the order in which a writer applies them."""

    first: Transform
    second: Transform

    def shape_in_file(self, shape: Shape) -> Shape:
        return self.second.shape_in_file(self.first.shape_in_file(shape))

    def read(self, stored: Stored, shape: Shape) -> Stored:
        return self.first.read(self.second.read(stored, self.first.shape_in_file(shape)), shape)

    def write(self, values: Tensor) -> Tensor:
        return self.second.write(self.first.write(values))


class Row(NamedTuple):
    name: str
    transform: Transform = Transform()
    kind: str | None = None  # where other programs read this tensor in one type only


Rows = Mapping[str, str | Row]  # A bare name stands for a row with no transform.


class Table:
    """A row is for a module or for one tensor, and `{}` in its names stands for a layer's number."""

    def __init__(self, rows: Rows) -> None:
        self.rows = {ours: row if isinstance(row, Row) else Row(row) for ours, row in rows.items()}

    def find(self, name: str) -> Row | None:
        """The row for exactly this name, with its numbers put in."""
        row = self.rows.get(_NUMBER.sub("{}", name))
        return None if row is None else row._replace(name=row.name.format(*_NUMBER.findall(name)))

    def row(self, name: str) -> Row:
        """The row for one of our tensors: its own, or else its module's."""
        if own := self.find(name):
            return own
        module, _, leaf = name.rpartition(".")
        if shared := self.find(module):
            return shared._replace(name=f"{shared.name}.{leaf}")
        raise RefzooError(f"the table of tensor names has no row for {name}")

    def inverse(self) -> "Table":
        """From the file's names to ours."""
        return Table({row.name: ours for ours, row in self.rows.items()})


def within(ours: str, theirs: str, rows: Rows) -> dict[str, Row]:
    """The rows with a prefix on each side."""
    return {ours + name: row._replace(name=theirs + row.name) for name, row in Table(rows).rows.items()}
