"""Control vectors: a direction for each layer's residual stream, as a patch and as llama.cpp's file."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from refzoo.arguments import require_count, require_list
from refzoo.batching import TokenRow
from refzoo.display.showing import Shown, heading, table
from refzoo.loaders.containers.atomic import replacing_file
from refzoo.loaders.containers.gguf_writer import plain_entry, write_gguf
from refzoo.loaders.containers.sources import Gguf, Source, open_source
from refzoo.loaders.containers.user_paths import require_replaceable, user_path
from refzoo.loaders.families import FAMILIES
from refzoo.loaders.plain_numbers import plain
from refzoo.loaders.progress import progress
from refzoo.model import AnyModel, eager
from refzoo.models import backbone_of
from refzoo.ops.errors import RefzooError, require
from refzoo.watching import hooked

from .direct_paths import decoder_blocks
from .inputs import ROWS_IN_A_BATCH, even_batches, rows_of

# llama.cpp adds the tensor `direction.N` to the output of block N, counted from 0. It refuses a file with N = 0.
FIRST_LAYER = 1
TENSOR_PREFIX = "direction."
ARCHITECTURE = "controlvector"


@dataclass(repr=False)
class ControlVector(Shown):
    directions: dict[int, Tensor]  # [D] by layer
    blocks: list[str]  # the path of every layer
    model_hint: str | None  # llama.cpp's name for the model's architecture

    def patch(self, strength: float = 1.0) -> dict[str, Callable[[Tensor], Tensor]]:
        """For `refzoo.patch`: adds `strength` times each direction to its layer's output, at every token."""
        scale = plain(strength)
        if not isinstance(scale, int | float) or not math.isfinite(scale):
            raise RefzooError(f"strength must be a finite number, not {strength!r}")
        return {self.blocks[layer]: _adding(scale * own) for layer, own in self.directions.items()}

    def save(self, path: Source) -> Path:
        """Writes the GGUF that llama.cpp's `--control-vector` reads."""
        target = user_path(path)
        require_replaceable(target, "a control vector", _is_control_vector)
        metadata = {
            "general.type": ARCHITECTURE,
            f"{ARCHITECTURE}.model_hint": self.model_hint,
            f"{ARCHITECTURE}.layer_count": len(self.directions),
        }
        tensors = {f"{TENSOR_PREFIX}{layer}": plain_entry(own) for layer, own in self.directions.items()}
        with replacing_file(target) as file:
            write_gguf(file, ARCHITECTURE, metadata, tensors)
        return target

    def __repr__(self) -> str:
        return f"ControlVector({len(self.directions)} of {len(self.blocks)} layers)"

    def _html(self) -> str:
        rows = [(self.blocks[layer], float(direction.norm())) for layer, direction in self.directions.items()]
        return heading("Control vector") + table(rows, ("added after", "length"))


def _adding(shift: Tensor) -> Callable[[Tensor], Tensor]:
    def add(x: Tensor) -> Tensor:
        require(
            len(shift) == x.shape[-1], f"the control vector is for a model of width {len(shift)}, not {x.shape[-1]}"
        )
        return x + shift.to(x)

    return add


def _is_control_vector(path: Path) -> bool:
    container = open_source(path, headers_only=True)
    names = list(container.stored) if isinstance(container, Gguf) else []
    return bool(names) and all(name.startswith(TENSOR_PREFIX) for name in names)


@torch.inference_mode(False)
@torch.no_grad()
def control_vector(
    model: AnyModel,
    positive: object,
    negative: object,
    *,
    layers: Iterable[int] | None = None,
    batch_size: int = ROWS_IN_A_BATCH,
) -> ControlVector:
    """For each layer, the mean of its output at the last token of the `positive` inputs, less that of the `negative`.

    Each is an input of `activations`, or a list of them. `layers` count from 0, and by default are all but layer 0,
    which llama.cpp cannot steer.
    """
    model = eager(model)
    _, blocks = decoder_blocks(model.module)
    layers = range(FIRST_LAYER, len(blocks)) if layers is None else layers
    require_list(layers, "layer")
    chosen = sorted({require_count("a layer", layer, least=0) for layer in layers})
    wanted = f"choose layers from {FIRST_LAYER} to {len(blocks) - 1}; llama.cpp cannot steer layer 0"
    require(chosen and chosen[0] >= FIRST_LAYER and chosen[-1] < len(blocks), wanted)

    sides = rows_of(model, positive, "positive"), rows_of(model, negative, "negative")
    towards, away = (_mean_states(model, [blocks[layer] for layer in chosen], rows, batch_size) for rows in sides)
    directions = (towards - away).float()
    require(directions.isfinite().all(), "the model's states are not finite; check its weights and its dtype")
    backbone = backbone_of(model.config)
    family = FAMILIES.get(backbone.model_type) if backbone else None
    hint = family.gguf.architecture if family else None
    return ControlVector(dict(zip(chosen, directions, strict=True)), blocks, hint)


def _mean_states(model: AnyModel, paths: Sequence[str], rows: Sequence[TokenRow], batch_size: int) -> Tensor:
    """[paths, D], at the rows' last tokens."""
    sums: dict[str, Tensor] = {}

    def add(path: str, output: Tensor) -> None:
        sums[path] = sums.get(path, 0) + output[:, -1].to("cpu", torch.float64).sum(0)

    with hooked(model.module, paths, add):
        for batch in progress("Recording", "batches", list(even_batches(rows, batch_size))):
            model.run_rows([rows[index] for index in batch], needs_output=False)
    return torch.stack([sums[path] for path in paths]) / len(rows)
