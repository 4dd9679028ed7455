"""A packed matrix with an adapter's update beside it. Merging the two would mean rounding the sum to blocks again."""

from collections.abc import Iterator

from torch import Tensor

from refzoo.loaders.adapter import LowRank

from .matrices import VALUES_IN_A_PRODUCT, Matrix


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

    def look_up(self, ids: Tensor) -> Tensor:
        return self.base.look_up(ids) + self.up[ids] @ self.down

    def pieces(self, values: int = VALUES_IN_A_PRODUCT) -> Iterator[tuple[slice, Tensor]]:
        for rows, piece in self.base.pieces(values):
            yield rows, piece + self.up[rows] @ self.down

    def multiply(self, x: Tensor) -> Tensor:
        return self.base.multiply(x) + x @ self.down.T.to(x.dtype) @ self.up.T.to(x.dtype)
