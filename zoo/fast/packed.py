"""Modules whose weight stays packed, and putting them into a model that is about to be loaded."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.device_map import CPU, DeviceMap
from refzoo.loaders.dialects.text.quantised_folder import ScaledFp8
from refzoo.loaders.edits import has_shipped_forward, same_maths_as
from refzoo.loaders.progress import progress
from refzoo.loaders.weights import Plan, dense_sizes
from refzoo.models.parts import Float32Part
from refzoo.ops.errors import require
from refzoo.ops.norms import at_least_float32

from .cpu.tiles import LAYOUTS
from .cuda.gpu_matrix import GpuMatrix
from .matrices import AdaptedMatrix, Matrix, TiledMatrix
from .read_only import READ_ONLY, ReadOnly, StandIn, guard_optimizers

STAND_IN = "packed_weight"
STAYS = "packed weights cannot be moved; load the model on that device"
ALIGNMENT = 64  # No vector then straddles two cache lines.
MOST_READERS = 8  # Each of these threads holds a piece of the file.
Place = tuple[Stored, torch.device]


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

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        require(x.device == self.matrix.device, STAYS)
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
        require(ids.device == self.matrix.device, STAYS)
        rows = self.matrix.look_up(ids.flatten())
        return rows.view(*ids.shape, self.matrix.columns).to(self.packed_weight.dtype)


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


def _packable(module: nn.Module, stored: Mapping[str, Stored], prefix: str = "") -> Iterator[tuple[str, type[Packed]]]:
    """The names of the weights that can stay packed, each with the class for its layer."""
    if isinstance(module, Float32Part):
        return
    packed_class = _packed_class(module)
    weight = stored.get(f"{prefix}weight")
    if packed_class and weight and weight.kind not in ("F32", "F64") and not weight.convert:
        yield f"{prefix}weight", packed_class
    for name, child in module.named_children():
        yield from _packable(child, stored, f"{prefix}{name}.")


def allocate_together(weights: Iterable[Stored]) -> dict[Stored, tuple[Tensor, ...]]:
    """The CPU's memory for all the matrices. Taken one by one, it would have holes where the reading was done."""
    wanted = {weight: matrix_class(weight, CPU).allocate(weight, torch.device("meta")) for weight in weights}
    # For so large a block, NumPy asks for huge pages, which are faster both to fill and to read.
    free = np.empty(sum(part.nbytes + ALIGNMENT for parts in wanted.values() for part in parts), np.uint8)

    def take(like: Tensor) -> Tensor:
        nonlocal free
        if not like.nbytes:
            return torch.empty(like.shape, dtype=like.dtype, device=CPU)
        start = -free.ctypes.data % ALIGNMENT
        taken = free[start : start + like.nbytes]
        free = free[start + like.nbytes :]
        return torch.from_numpy(taken).view(like.dtype).view(like.shape)

    return {weight: tuple(map(take, parts)) for weight, parts in wanted.items()}


def matrix_class(stored: Stored, device: torch.device) -> type[Matrix]:
    if device.type != "cpu":
        return GpuMatrix
    return TiledMatrix if stored.kind in LAYOUTS else Matrix


def packed_sizes(planned: Plan, dtype: torch.dtype, devices: DeviceMap) -> dict[str, int]:
    """Like `dense_sizes`, for a packed load."""
    sizes = dense_sizes(planned.module, dtype)
    for name, _ in _packable(planned.module, planned.stored):
        weight = planned.stored[name]
        parts = matrix_class(weight, devices.of(name)).allocate(weight, torch.device("meta"))
        sizes[name] = sum(part.nbytes for part in parts) if name in sizes else 0
        if name in planned.updates:
            sizes[name] += planned.updates[name].nbytes
    return sizes


def _read_matrices(places: Collection[Place]) -> dict[Place, Matrix]:
    """Tiles are read on several threads. PyTorch writes the others, and its modes and streams belong to this thread."""
    parts = allocate_together(weight for weight, device in places if device == CPU)

    def read(weight: Stored, device: torch.device) -> Matrix:
        return matrix_class(weight, device)(weight, device, parts[weight] if device == CPU else None)

    matrices = {}
    pool = ThreadPoolExecutor(min(torch.get_num_threads(), MOST_READERS), "packing")
    try:
        tiled = {place: pool.submit(read, *place) for place in places if matrix_class(*place) is TiledMatrix}
        with progress("Packing", "bytes", total=sum(weight.nbytes for weight, _ in places)) as bar:
            for place in places:
                weight, device = place
                matrices[place] = tiled[place].result() if place in tiled else read(weight, device)
                bar.update(weight.nbytes)
    finally:
        pool.shutdown(cancel_futures=True)
    return matrices


def pack(planned: Plan, dtype: torch.dtype, devices: DeviceMap) -> None:
    """Reads the matrices of a module on the meta device. Tied layers share one."""
    guard_optimizers()
    is_fp8 = any(isinstance(weight, ScaledFp8) for weight in planned.stored.values())
    require(not is_fp8, "FP8 weights cannot stay packed; leave out packed, or convert the model to a Q8_0 GGUF")
    classes = dict(_packable(planned.module, planned.stored))
    places = dict.fromkeys((planned.stored[name], devices.of(name)) for name in classes)
    matrices = _read_matrices(places)
    if slow := [matrix.kind for matrix in matrices.values() if not matrix.has_kernel]:
        kinds = ", ".join(sorted(set(slow)))
        cause = f"there is no kernel for {kinds}, so {len(slow)} of {len(matrices)} matrices are very slow"
        warnings.warn(f"{cause}; leave out packed, or use a file in Q4_K_M, IQ4_XS or Q8_0", stacklevel=2)
    for name, packed_class in classes.items():
        weight = planned.stored[name]
        layer = planned.module.get_submodule(name.removesuffix(".weight"))
        matrix = matrices[weight, devices.of(name)]
        if name in planned.updates:
            matrix = AdaptedMatrix(matrix, planned.updates[name])
        del layer.weight
        layer.__class__ = packed_class
        assert isinstance(layer, Packed)
        vars(layer).update(matrix=matrix, weight_shape=torch.Size(weight.shape))
        layer.packed_weight = StandIn(torch.empty(0, dtype=dtype, device=matrix.device))
