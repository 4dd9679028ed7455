"""Modules whose weight stays packed, and putting them into a model that is about to be loaded."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.device_map import CPU, DeviceMap
from refzoo.loaders.edits import has_shipped_forward, same_maths_as
from refzoo.loaders.progress import progress
from refzoo.loaders.weights import Plan, dense_sizes
from refzoo.models.parts import Float32Part
from refzoo.ops.errors import require
from refzoo.ops.norms import at_least_float32

from .adapted import AdaptedMatrix
from .matrices import Matrix, allocate_together, matrix_class
from .read_only import READ_ONLY, ReadOnly, StandIn, guard_optimizers

STAND_IN = "packed_weight"


class _Context(Protocol):
    matrix: Matrix


class _Product(torch.autograd.Function):
    """Gradients pass through to x, so adapters train beside packed weights. No dense matrix is kept for it."""

    @staticmethod
    def forward(context: _Context, x: Tensor, matrix: Matrix) -> Tensor:
        context.matrix = matrix
        return matrix.multiply(x)

    @staticmethod
    def backward(context: _Context, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.new_zeros(len(gradient), context.matrix.columns)
        for rows, piece in context.matrix.pieces():
            total.addmm_(gradient[:, rows], piece.to(gradient.dtype))
        return total, None


class Packed(nn.Module):
    """Mixed into a PyTorch layer in place of its `weight` parameter. Reading `weight` gives a dense copy."""

    matrix: Matrix
    weight_shape: torch.Size
    packed_weight: StandIn

    @property
    def weight(self) -> Tensor:
        with torch.inference_mode(False):
            return self.dense().as_subclass(ReadOnly)

    def dense(self) -> Tensor:
        matrix = self.matrix
        dense = torch.empty(matrix.rows, matrix.columns, dtype=self.packed_weight.dtype, device=matrix.device)
        for rows, piece in matrix.pieces():
            dense[rows] = piece
        return dense.view(self.weight_shape)

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        require(name != "weight", READ_ONLY)
        super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.dense()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + STAND_IN]

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        require(f"{prefix}weight" not in state, READ_ONLY)
        super()._load_from_state_dict(state | {prefix + STAND_IN: self.packed_weight}, prefix, *rest)

    def check(self, x: Tensor) -> None:
        stays = x.device == self.matrix.device
        require(stays, "packed weights cannot be moved; load the model on that device")

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        self.check(x)
        require(x.shape[-1] == self.matrix.columns, "the input's width does not fit the packed matrix")
        rows = x.reshape(-1, x.shape[-1])
        if rows.requires_grad or bias is not None:  # A sum follows the product, so that must not be rounded.
            rows = rows.to(at_least_float32(x.dtype))
        y = _Product.apply(rows, self.matrix) if rows.requires_grad else self.matrix.multiply(rows)
        if bias is not None:
            y = y + bias
        return y.view(*x.shape[:-1], self.matrix.rows).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.matrix.kind} {list(self.weight_shape)}"


@same_maths_as(nn.Linear)
class PackedLinear(Packed, nn.Linear):  # type: ignore[override]
    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.bias) if has_shipped_forward(nn.Linear) else super().forward(x)


@same_maths_as(nn.Conv1d)
class PackedPointwise(Packed, nn.Conv1d):  # type: ignore[override]
    def forward(self, x: Tensor) -> Tensor:
        return self.product(x.mT, self.bias).mT if has_shipped_forward(nn.Conv1d) else super().forward(x)


@same_maths_as(nn.Embedding)
class PackedEmbedding(Packed, nn.Embedding):  # type: ignore[override]
    def forward(self, ids: Tensor) -> Tensor:
        if not has_shipped_forward(nn.Embedding):
            return super().forward(ids)
        self.check(ids)
        rows = self.matrix.look_up(ids.flatten())
        return rows.view(*ids.shape, self.matrix.columns).to(self.packed_weight.dtype)


class _Packable(NamedTuple):
    name: str  # of its weight
    layer: nn.Module
    packed_class: type[Packed]
    weight: Stored


def _packed_class(layer: nn.Module) -> type[Packed] | None:
    """Only these exact classes are packed. Every other module stays dense, and runs as it is written."""
    if type(layer) is nn.Linear:
        return PackedLinear
    if type(layer) is nn.Embedding and layer.max_norm is None:
        return PackedEmbedding
    if type(layer) is nn.Conv1d:
        is_pointwise = (layer.kernel_size, layer.stride, layer.padding, layer.groups) == ((1,), (1,), (0,), 1)
        return PackedPointwise if is_pointwise else None
    return None


def _packable(module: nn.Module, stored: Mapping[str, Stored], prefix: str = "") -> Iterator[_Packable]:
    if isinstance(module, Float32Part):
        return
    packed_class = _packed_class(module)
    weight = stored.get(f"{prefix}weight")
    if packed_class and weight and weight.kind not in ("F32", "F64") and not weight.convert:
        yield _Packable(f"{prefix}weight", module, packed_class, weight)
    for name, child in module.named_children():
        yield from _packable(child, stored, f"{prefix}{name}.")


def packed_sizes(planned: Plan, dtype: torch.dtype, devices: DeviceMap) -> dict[str, int]:
    """Like `dense_sizes`, for a packed load."""
    sizes = dense_sizes(planned.module, dtype)
    for name, _layer, _packed_class, weight in _packable(planned.module, planned.stored):
        sizes[name] = matrix_class(weight, devices.of(name)).nbytes(weight) if name in sizes else 0
        if name in planned.updates:
            sizes[name] += planned.updates[name].nbytes
    return sizes


def _warn_of_slow_types(matrices: Collection[Matrix]) -> None:
    slow = [matrix.kind for matrix in matrices if not matrix.has_kernel]
    if slow:
        kinds = ", ".join(sorted(set(slow)))
        cause = f"there is no kernel for {kinds}, so {len(slow)} of {len(matrices)} matrices are unpacked at every step"
        advice = "leave out packed, or use a file in Q4_K_M, IQ4_XS or Q8_0"
        warnings.warn(f"{cause}, which is very slow; {advice}", stacklevel=2)


def pack(planned: Plan, dtype: torch.dtype, devices: DeviceMap) -> None:
    """Reads the matrices of a module on the meta device. Tied layers share one."""
    guard_optimizers()
    layers = list(_packable(planned.module, planned.stored))
    places = dict.fromkeys((packable.weight, devices.of(packable.name)) for packable in layers)
    parts = allocate_together(weight for weight, device in places if device == CPU)
    matrices = {}
    with progress("Packing", "bytes", total=sum(weight.nbytes for weight, _ in places)) as bar:
        for weight, device in places:
            memory = parts[weight] if device == CPU else None
            matrices[weight, device] = matrix_class(weight, device)(weight, device, memory)
            bar.update(weight.nbytes)
    _warn_of_slow_types(matrices.values())
    for name, layer, packed_class, weight in layers:
        matrix = matrices[weight, devices.of(name)]
        if name in planned.updates:
            matrix = AdaptedMatrix(matrix, planned.updates[name])
        del layer.weight
        layer.__class__ = packed_class
        assert isinstance(layer, Packed)
        vars(layer).update(matrix=matrix, weight_shape=torch.Size(weight.shape))
        layer.packed_weight = StandIn(torch.empty(0, dtype=dtype, device=matrix.device))
