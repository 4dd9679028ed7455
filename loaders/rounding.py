"""Keeps a save from rounding a model twice, or from rounding away what an adapter or training has changed.

Weights from a quantised file are on its type's grid, so a change of under half a step is rounded back.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import gguf
import torch
from torch import Tensor

from refzoo.models import ModelConfig
from refzoo.ops.blocks import PLAIN_TYPES
from refzoo.ops.errors import RefzooError, require

from .checkpoint import Export
from .containers.kept_scales import blocks_holding, in_file_order
from .containers.sources import open_source
from .containers.stored import Stored
from .opening import read_checkpoint
from .weights import plan

HEADS = ("head.", "score.")  # A GGUF holds these in F32.
MATRICES_CHECKED = 16
LEAST_KEPT = 0.8  # of a change
FINE_KINDS = {"F32", "F16", "BF16", "Q8_0"}  # Whether these keep an update is known only after training.
MERGED_INTO = "merged_into"  # In a merged model's metadata, it lists the coarse types of the LoRA's base.


def kept_matrices(
    shapes: Mapping[str, tuple[int, ...]], tensor: Callable[[str], Tensor], stored: Mapping[str, Stored]
) -> dict[str, Stored]:
    """The matrices as they were loaded, if all are still on the grids of their blocks. Otherwise there are none."""

    def is_on_grid(name: str) -> bool:
        if name not in stored or stored[name].shape != shapes[name]:
            return False
        own = stored[name]
        return own.kind in PLAIN_TYPES or blocks_holding(own, in_file_order(own, tensor(name))) is not None

    matrices = [name for name, shape in shapes.items() if len(shape) > 1 and not name.startswith(HEADS)]
    with suppress(RefzooError):  # The file may be gone.
        if all(map(is_on_grid, matrices)):
            return {name: stored[name] for name in matrices}
    return {}


def coarse_kinds(stored: Mapping[str, Stored]) -> list[str]:
    return sorted({tensor.kind for tensor in stored.values()} - FINE_KINDS)


def require_merge_kept(kind: str, base_kinds: Collection[str]) -> None:
    cause = f"the LoRA's base was stored as {kind}, so rounding to that type again would undo most of the LoRA"
    advice = "write q8_0 or f16, keep the LoRA as an adapter, or finetune with quant and this model as the teacher"
    require(not kind.startswith(tuple(base_kinds)), f"{cause}; {advice}")


def require_changes_kept(export: Export[ModelConfig], stored: Mapping[str, Stored], written: Path) -> None:
    """`stored` has the weights as they were loaded, and `written` is the export before it takes its place."""
    changed = [name for name in export.shapes if name in stored and _change(export, name, stored[name]) is not None]
    if not changed:
        return
    read_back = plan(read_checkpoint(open_source(written)), compare_copies=False).stored
    checked = changed[:: max(1, len(changed) // MATRICES_CHECKED)]
    lost = []
    kinds = ["Q8_0", "F16"] if written.is_file() else ["F16"]
    for name in checked:
        values = export.tensor(name).detach().to("cpu", torch.float32)
        change = _change(export, name, stored[name])
        if change is not None and not _keeps(read_back[name].read() - values, change):
            lost.append(name)
            kinds = [kind for kind in kinds if _keeps(_rounded(values, kind) - values, change)]
    if 2 * len(lost) > len(checked):
        cause = f"{export.kind} would round away much of what was changed since the base, as in {lost[0]}"
        raise RefzooError(f"{cause}; write {[*kinds, 'F32'][0].lower()}, which keeps it")


def _change(export: Export[ModelConfig], name: str, stored: Stored) -> Tensor | None:
    """How a matrix has changed since its file was read. It is None for no change, or if that file is gone."""
    if len(stored.shape) == 2 and stored.shape == export.shapes[name]:
        values = export.tensor(name).detach().cpu()
        with suppress(RefzooError):
            before = replace(stored, convert=None).read(values.dtype)  # `convert` would add an adapter's update.
            return None if torch.allclose(values, before) else values.float() - before.float()
    return None


def _keeps(error: Tensor, change: Tensor) -> bool:
    """Whether most of the change survives. Ordinary rounding is noise, so three standard deviations are allowed."""
    undone = -error * change
    return bool(undone.sum() - 3 * undone.norm() <= (1 - LEAST_KEPT) * change.square().sum())


def _rounded(values: Tensor, kind: str) -> Tensor:
    if kind == "F16" or values.shape[-1] % 32:
        return values.half().float()
    blocks = gguf.GGMLQuantizationType[kind]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(values.numpy(), blocks), blocks))
