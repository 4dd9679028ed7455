"""Modules whose weight stays packed, and putting them into a model that is about to be loaded."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from refzoo.loaders.progress import progress
from refzoo.loaders.stored import Stored
from refzoo.loaders.weights import dense_bytes
from refzoo.ops.errors import require
from refzoo.ops.norms import at_least_float32

from .matrices import Matrix, matrix_class

READ_ONLY = "packed weights cannot be changed; load the model without packed, or use refzoo.patch"


class _Product(torch.autograd.Function):
    """Gradients pass through to x, so adapters train beside packed weights. No dense matrix is kept for it."""

    @staticmethod
    def forward(context: Any, x: Tensor, matrix: Matrix) -> Tensor:
        context.matrix = matrix
        return matrix.multiply(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.new_zeros(len(gradient), context.matrix.columns)
        for rows, piece in context.matrix.pieces():
            total.addmm_(gradient[:, rows], piece.to(gradient.dtype))
        return total, None


class Packed(nn.Module):
    """Mixed into a PyTorch layer in place of its `weight` parameter. Reading `weight` gives a dense copy."""

    matrix: Matrix
    weight_shape: torch.Size
    like: Tensor  # an empty buffer, which follows module.to(dtype)
    bias: Any

    @property
    @torch.inference_mode()  # so that a write to the copy raises, and does not vanish
    def weight(self) -> Tensor:
        return self.dense()

    def dense(self) -> Tensor:
        dense = torch.empty(self.matrix.rows, self.matrix.columns, dtype=self.like.dtype, device=self.matrix.device)
        for rows, piece in self.matrix.pieces():
            dense[rows] = piece
        return dense.view(self.weight_shape)

    def __setattr__(self, name: str, value: Any) -> None:
        require(name != "weight", READ_ONLY)
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        require(f"{prefix}weight" not in state, READ_ONLY)
        super()._load_from_state_dict(state, prefix, *rest)

    def pieces(self, rows: int) -> Iterator[Tensor]:
        return (piece for _, piece in self.matrix.pieces(rows * self.matrix.columns))

    def check(self, x: Tensor) -> None:
        require(
            x.device.type == self.matrix.device.type, "packed weights cannot be moved; load the model on that device"
        )

    def product(self, x: Tensor) -> Tensor:
        self.check(x)
        require(x.shape[-1] == self.matrix.columns, "the input's width does not fit the packed matrix")
        rows = x.reshape(-1, x.shape[-1]).to(at_least_float32(x.dtype))
        y = _Product.apply(rows, self.matrix) if rows.requires_grad else self.matrix.multiply(rows)
        return (y if self.bias is None else y + self.bias).view(*x.shape[:-1], self.matrix.rows).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.matrix.kind} {list(self.weight_shape)}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.dense()
        super()._save_to_state_dict(destination, prefix, keep_vars)


class PackedLinear(Packed, nn.Linear):  # type: ignore[override]
    def forward(self, x: Tensor) -> Tensor:
        return self.product(x)


class PackedPointwise(Packed, nn.Conv1d):  # type: ignore[override]
    def forward(self, x: Tensor) -> Tensor:
        return self.product(x.mT).mT


class PackedEmbedding(Packed, nn.Embedding):  # type: ignore[override]
    def forward(self, ids: Tensor) -> Tensor:
        self.check(ids)
        return self.matrix.look_up(ids.flatten()).view(*ids.shape, self.matrix.columns).to(self.like.dtype)


PACKED: dict[type, type[Packed]] = {nn.Linear: PackedLinear, nn.Conv1d: PackedPointwise, nn.Embedding: PackedEmbedding}


def _packable(module: nn.Module, stored: Mapping[str, Stored], prefix: str = "") -> Iterator[tuple[Any, Stored]]:
    """A part that keeps float32, as the decision head does, is trained in full and so stays dense."""
    weight = stored.get(f"{prefix}weight")
    if type(module) in PACKED and weight and weight.kind not in ("F32", "F64") and weight.shape[2:] in ((), (1,)):
        yield module, weight
    for name, child in module.named_children():
        if not getattr(child, "keeps_float32", False):
            yield from _packable(child, stored, f"{prefix}{name}.")


def packed_bytes(module: nn.Module, stored: Mapping[str, Stored], dtype: torch.dtype, device: torch.device) -> int:
    matrices = {weight for _, weight in _packable(module, stored)}
    packed = sum(part.nbytes for weight in matrices for part in matrix_class(weight, device).allocate(weight, "meta"))
    return dense_bytes(module, dtype) - sum(weight.numel for weight in matrices) * dtype.itemsize + packed


def pack(module: nn.Module, stored: Mapping[str, Stored], dtype: torch.dtype, device: torch.device) -> None:
    """Reads the matrices of a module on the meta device. Tied layers share one."""
    layers, matrices = list(_packable(module, stored)), {}
    with progress("Packing", "bytes", total=sum(weight.nbytes for weight in {weight for _, weight in layers})) as bar:
        for layer, weight in layers:
            if weight not in matrices:
                matrices[weight] = matrix_class(weight, device)(weight, device)
                bar.update(weight.nbytes)
            layer.matrix, layer.weight_shape = matrices[weight], layer.weight.shape
            layer.register_buffer("like", torch.empty(0, dtype=dtype, device=device), persistent=False)
            del layer.weight
            layer.__class__ = PACKED[type(layer)]
