"""A packed matrix with an adapter's update beside it. Merging the two would mean rounding the sum to blocks again."""

from collections.abc import Iterator

from torch import Tensor

from refzoo.loaders.adapter import LowRank
from refzoo.ops.norms import at_least_float32

from .matrices import Matrix


class AdaptedMatrix(Matrix):
    """Its values are those of `base` plus up · down."""

    def __init__(self, base: Matrix, update: LowRank) -> None:
        self.base = base
        self.kind = f"{base.kind} with an adapter"
        self.device = base.device
        self.rows = base.rows
        self.columns = base.columns
        self.up = update.up.read(base.device) * update.scale
        self.down = update.down.read(base.device)

    @property
    def descriptor(self) -> None:
        return None

    @property
    def fits_a_graph(self) -> bool:
        return self.base.fits_a_graph

    def look_up(self, ids: Tensor) -> Tensor:
        return self.base.look_up(ids) + self.up[ids] @ self.down

    def pieces(self, values: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        for rows, piece in self.base.pieces(values):
            yield rows, piece + self.up[rows] @ self.down

    def multiply(self, x: Tensor) -> Tensor:
        wide = x.to(at_least_float32(x.dtype))
        update = wide @ self.down.T.to(wide.dtype) @ self.up.T.to(wide.dtype)
        return (self.base.multiply(wide) + update).to(x.dtype)
