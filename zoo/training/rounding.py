"""Training through the export's blocks.

The untrained model is quantised once, which fixes each block's scale. From then on the forward pass sees each weight
rounded onto those grids, and its gradient goes straight through to the unrounded one.
"""

import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.fast.packed import Packed, matrix_class
from refzoo.loaders.containers.atomic import scratch_folder
from refzoo.loaders.containers.sources import open_source
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.lora import Factors
from refzoo.loaders.opening import read_checkpoint
from refzoo.loaders.origin import IN_MEMORY, Origin
from refzoo.loaders.rounding import MERGED_INTO
from refzoo.loaders.saving import save
from refzoo.loaders.shards import own_values, set_values, whole
from refzoo.loaders.weights import plan
from refzoo.model import AnyModel
from refzoo.ops.blocks import FORMATS, PLAIN_TYPES
from refzoo.ops.errors import RefzooError, require
from refzoo.ops.grids import Grid

ROWS_SAMPLED = 64
ON_GRID = 0.1  # steps. Weights that were never on this grid are on average a quarter of a step from it.
DITHER = 0.98  # of a step. Under a whole one, no weight starts on another level.


@contextmanager
def quantised_start(model: AnyModel, kind: str, output: Path, has_teacher: bool) -> Iterator[Origin]:
    """Writes the untrained model as `kind`, in a temporary file beside `output`. Gives it as the model's origin."""
    origin = model.origin
    if has_teacher:  # The rounding may then undo earlier training, since the teacher says what the model is to be.
        model.metadata.pop(MERGED_INTO, None)
        if origin.adapter:
            origin = IN_MEMORY
    with scratch_folder(output.parent) as scratch:
        file = scratch / "start.gguf"
        try:
            with warnings.catch_warnings(action="ignore"):  # The export gives the same warnings.
                # Of a sharded model, every process gets the first one's file.
                written = save(model.module, model.tokenizer, model.metadata, file, kind, origin)
                stored = plan(read_checkpoint(open_source(written)), compare_copies=False).stored
        except RefzooError as error:
            raise RefzooError(str(error).replace(str(file), str(output))) from None
        yield model.origin._replace(stored=stored, kind=kind)


def typical_step(stored: Mapping[str, Stored]) -> float:
    """The median distance between neighbouring values that a weight can take."""
    grids = [Grid.of(_matrix(own).raw(0, ROWS_SAMPLED), own.kind) for own in stored.values() if own.kind in FORMATS]
    return median([grid.gap * float(grid.steps.abs().median()) for grid in grids] or [0.0])


def rate_shares(stored: Mapping[str, Stored]) -> dict[str, float]:
    """The learning rate suits the typical step. A finer type, such as the output matrix's, gets this share of it."""
    typical = typical_step(stored)
    shares: dict[str, float] = {}
    for kind in {own.kind for own in stored.values()} & FORMATS.keys():
        alike = {name: own for name, own in stored.items() if own.kind == kind}
        shares |= dict.fromkeys(alike, min(1.0, round(typical_step(alike) / typical, 2)))
    return shares


def _matrix(stored: Stored) -> Stored:
    return replace(stored, shape=(stored.shape[0], stored.numel // stored.shape[0]))


class Rounding:
    """How the export rounds one trained weight. This base class is for a 16-bit type."""

    def __init__(self, stored: Stored) -> None:
        self.kind = stored.kind

    def start(self, weight: Tensor) -> Tensor:
        """The unrounded float32 values that training starts from, in memory of their own."""
        return weight.to(torch.float32, copy=True)

    def rounded(self, values: Tensor) -> Tensor:
        return self._rounded_(values.clone())

    def _rounded_(self, values: Tensor) -> Tensor:
        return values.to(PLAIN_TYPES[self.kind]).float()

    @torch.no_grad()
    def merged(self, factors: Factors, weight: Tensor) -> Tensor:
        """The product is in place, which autocast leaves in float32."""
        return self._rounded_(self.start(weight).addmm_(factors.up, factors.down, alpha=factors.scale))


class BlockRounding(Rounding):
    """Rounds onto the grids of the weight's blocks.

    A weight that starts on the grid would ignore every update under half a step. So it starts at a random place within
    its step, where it rounds to the same value. An update of a tenth of a step then moves a tenth of such weights.
    """

    def __init__(self, stored: Stored, weight: Tensor, seed: int) -> None:
        super().__init__(stored)
        cause = f"{stored.name} is {stored.kind}, which has no grid to train on"
        require(stored.kind in FORMATS, f"{cause}; train in another type, or without quant and convert the export")
        data = _matrix(stored).raw()
        self.grid = Grid.of((data if stored.row_order is None else data[stored.row_order]).to(weight.device), self.kind)
        require(self.grid.steps.any(), f"{stored.name} is all zeros, so its blocks cannot change; freeze it")
        self.column_order = None if stored.column_order is None else stored.column_order.to(weight.device)
        in_steps = self._in_steps_(super().start(weight))
        self.is_on_grid = (in_steps - self.grid.nearest_(in_steps.clone())).abs().mean() < ON_GRID * self.grid.gap
        generator = torch.Generator().manual_seed(seed)
        self.row_draws = torch.rand(len(weight), 1, 1, generator=generator).to(weight.device)
        self.column_draws = torch.rand(in_steps.shape[1:], generator=generator).to(weight.device)
        # A quantiser may choose codes before it rounds their scale, so a few of them are not the nearest.
        quantised = stored.read(device=weight.device)
        self.misses = (self._rounded_(self._placed(weight)) != quantised).nonzero(as_tuple=True)
        self.chosen = quantised[self.misses]

    def start(self, weight: Tensor) -> Tensor:
        return self._placed(weight).index_put_(self.misses, self.chosen)

    def _placed(self, weight: Tensor) -> Tensor:
        values = super().start(weight)
        if not self.is_on_grid:
            return values
        # These sums are as good as a draw for each weight, and need not be kept.
        dither = (self.row_draws + self.column_draws).frac_().sub_(0.5)
        levels = self.grid.nearest_(self._in_steps_(values))
        return self._values_(levels.add_(dither, alpha=DITHER * self.grid.gap), weight.shape)

    def _rounded_(self, values: Tensor) -> Tensor:
        return self._values_(self.grid.nearest_(self._in_steps_(values)), values.shape)

    def _in_steps_(self, values: Tensor) -> Tensor:
        rows = values.flatten(1)
        return self.grid.in_steps_(rows if self.column_order is None else rows[:, self.column_order.argsort()])

    def _values_(self, in_steps: Tensor, shape: torch.Size) -> Tensor:
        rows = self.grid.values_(in_steps)
        return (rows if self.column_order is None else rows[:, self.column_order]).view(shape)


@torch.no_grad()
def see_as_stored(
    module: nn.Module, stored: Mapping[str, Stored], trained: Collection[str], seed: int
) -> dict[str, Rounding]:
    """Gives each frozen weight the values in `stored`. Returns how each `trained` one is rounded."""
    roundings: dict[str, Rounding] = {}
    kinds: dict[int, str] = {}
    for name, own in stored.items():
        if own.kind == "F32" or not own.is_float:
            continue
        path, _, leaf = name.rpartition(".")
        layer = module.get_submodule(path)
        is_packed = isinstance(layer, Packed) and leaf == "weight"
        weight = _dense(layer) if is_packed else whole(layer.get_parameter(leaf))
        kind = kinds.setdefault(id(layer), own.kind)
        require(kind == own.kind, f"{name} is shared by layers that get different types; give each layer a copy")
        if name in trained:
            own_seed = zlib.crc32(f"{seed} {name}".encode())
            roundings[name] = Rounding(own) if own.kind in PLAIN_TYPES else BlockRounding(own, weight, own_seed)
        elif not torch.equal(values := own.read(weight.dtype, weight.device), weight):
            if is_packed:
                vars(layer)["matrix"] = matrix_class(own, weight.device)(own, weight.device)
            else:
                set_values(layer.get_parameter(leaf), values)
    return roundings


def _dense(layer: nn.Module) -> Tensor:
    return layer.dense() if isinstance(layer, Packed) else layer.get_parameter("weight")


@contextmanager
def rounded_weights(roundings: Mapping[nn.Parameter, Rounding]) -> Iterator[None]:
    """Within the block the weights hold their rounded values, so their gradients are those of the rounded model."""
    unrounded = {weight: own_values(weight).clone() for weight in roundings}
    try:
        round_in_place(roundings)
        yield
    finally:
        for weight, values in unrounded.items():
            own_values(weight).copy_(values)


def round_in_place(roundings: Mapping[nn.Parameter, Rounding]) -> None:
    """FSDP gathers a weight from the memory that it was given."""
    for weight, rounding in roundings.items():
        values = own_values(weight)
        values.copy_(rounding.rounded(values))


def keep_rows(rounding: Rounding, rows: slice) -> None:
    """From now on, `rounded` takes only these rows of the weight."""
    if isinstance(rounding, BlockRounding):
        grid = rounding.grid
        offsets = None if grid.offsets is None else grid.offsets[rows].clone()
        rounding.grid = grid._replace(steps=grid.steps[rows].clone(), offsets=offsets)


def merged_product(base: nn.Linear, rounding: Rounding, factors: Factors, x: Tensor) -> Tensor:
    """The layer as the export will hold it, with its LoRA merged and rounded. Only x gets a gradient."""
    return _Product.apply(x, base.bias, lambda: rounding.merged(factors, _dense(base)).to(x.dtype))


class _Product(torch.autograd.Function):
    """Makes the matrix again for the backward pass. Keeping each would hold a dense copy of the model."""

    @staticmethod
    def forward(context: Any, x: Tensor, bias: Tensor | None, matrix: Callable[[], Tensor]) -> Tensor:
        context.matrix = matrix
        return F.linear(x, matrix(), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ context.matrix().to(gradient.dtype), None, None
