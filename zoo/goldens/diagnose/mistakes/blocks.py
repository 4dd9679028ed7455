"""Mistakes in unpacking a quantised weight. Each is tried on one block type at a time, which its cause names."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.fast.packed import Packed
from refzoo.goldens.record.runs import Run
from refzoo.loaders.containers.stored import Stored
from refzoo.ops.blocks import FORMATS, Fields, block_size, values_of

from .mistake import Mistake, Site, changed

Change = Callable[[Fields, "Layout"], Fields]
SMALLEST_NORMAL = torch.finfo(torch.float16).tiny


@dataclass(frozen=True)
class Layout:
    offset: int = 0  # what is subtracted from the stored codes
    low_bits: int = 4  # those of a code that are stored together; any others are in a field of their own
    run: int = 16  # the number of bytes whose low bits are unpacked before their high bits
    has_high_bits: bool = False


LAYOUTS = {
    "Q8_0": Layout(low_bits=8),
    "Q4_0": Layout(offset=8),
    "Q4_1": Layout(),
    "Q5_0": Layout(offset=16, has_high_bits=True),
    "Q5_1": Layout(has_high_bits=True),
    "Q2_K": Layout(low_bits=2, run=32),
    "Q3_K": Layout(offset=4, low_bits=2, run=32, has_high_bits=True),
    "Q4_K": Layout(run=32),
    "Q5_K": Layout(run=32, has_high_bits=True),
    "Q6_K": Layout(offset=32, run=64, has_high_bits=True),
    "IQ4_NL": Layout(),
    "IQ4_XS": Layout(),
}


def _with_low_bits(change: Callable[[Tensor], Tensor]) -> Change:
    """`change` takes and gives the low bits as [blocks, runs, fields of a byte, bytes of a run]."""

    def wrong(fields: Fields, layout: Layout) -> Fields:
        if layout.low_bits == 8:
            return fields
        stored = fields.codes.int() + layout.offset
        low = stored % 2**layout.low_bits
        moved = change(low.unflatten(1, (-1, 8 // layout.low_bits, layout.run))).flatten(1)
        return fields._replace(codes=stored - low + moved - layout.offset)

    return wrong


def _with_high_bits(change: Callable[[Tensor], Tensor]) -> Change:
    def wrong(fields: Fields, layout: Layout) -> Fields:
        if not layout.has_high_bits:
            return fields
        stored = fields.codes.int() + layout.offset
        unit = 2**layout.low_bits
        return fields._replace(codes=stored % unit + change(stored // unit) * unit - layout.offset)

    return wrong


def _unsigned(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.int() % 256


def _as_signed(fields: Fields, layout: Layout) -> Fields:
    return fields._replace(codes=fields.codes.int() - layout.offset * fields.codes.int().add(0.5).sign().int())


def _in_groups(change: Callable[[Tensor], Tensor]) -> Change:
    def wrong(fields: Fields, layout: Layout) -> Fields:
        scales, minimums = (None if part is None else change(part.int()) for part in (fields.scales, fields.minimums))
        return fields._replace(scales=scales, minimums=minimums)

    return wrong


def _in_floats(change: Callable[[Tensor], Tensor]) -> Change:
    def wrong(fields: Fields, layout: Layout) -> Fields:
        return fields._replace(d=change(fields.d), d_min=None if fields.d_min is None else change(fields.d_min))

    return wrong


def _last_four_cut(groups: Tensor) -> Tensor:
    return torch.cat((groups[:, :4], groups[:, 4:] % 16), 1)


CHANGES: dict[str, Change] = {
    "the codes of each byte are taken as neighbours": _with_low_bits(lambda low: low.mT),
    "the high bits of each byte are taken before the low ones": _with_low_bits(lambda low: low.flip(2)),
    "the codes' offset is not subtracted": lambda fields, layout: fields._replace(codes=fields.codes + layout.offset),
    "the codes are one too large": lambda fields, layout: fields._replace(codes=fields.codes.int() + 1),
    "the codes are read as two's complement, in place of subtracting the offset": _as_signed,
    "8 is subtracted from codes that have no offset": lambda fields, layout: fields._replace(codes=fields.codes - 8),
    "the codes are read as unsigned": lambda fields, layout: fields._replace(codes=fields.codes.int() % 256),
    "the codes' high bits are left out": _with_high_bits(torch.zeros_like),
    "the codes' high bit is inverted": _with_high_bits(lambda high: high ^ 1),
    "the minimum is left out": lambda fields, layout: fields._replace(d_min=None),
    "the minimum has the wrong sign": lambda fields, layout: fields._replace(d_min=_negated(fields.d_min)),
    "the groups' scales are read as unsigned": lambda fields, layout: fields._replace(scales=_unsigned(fields.scales)),
    "the last four groups' scales lack their top bits": _in_groups(_last_four_cut),
    "the first group's scale serves every group": _in_groups(lambda groups: groups[:, :1].expand_as(groups)),
    "each pair of groups has the first one's scale": _in_groups(lambda groups: groups[:, ::2].repeat_interleave(2, 1)),
    "subnormal float16 scales are flushed to zero": _in_floats(lambda d: d * (d.abs() >= SMALLEST_NORMAL)),
    "the float16 scales are read as bfloat16": _in_floats(lambda d: d.half().view(torch.bfloat16).float()),
    "the scales lose their sign": _in_floats(torch.abs),
}


def _negated(values: Tensor | None) -> Tensor | None:
    return None if values is None else -values


def _unpacked(weight: Stored, change: Change) -> Tensor:
    _, block_bytes = block_size(weight.kind)
    fields = change(FORMATS[weight.kind](weight.raw().view(-1, block_bytes)), LAYOUTS[weight.kind])
    if fields.levels:  # Only four bits of a wrong code can choose a level.
        fields = fields._replace(codes=fields.codes % len(fields.levels))
    values = values_of(fields).view(weight.shape)
    if weight.column_order is not None:
        values = values[:, weight.column_order]
    return values if weight.row_order is None else values[weight.row_order]


def stored_weight(run: Run, path: str) -> Stored | None:
    """A tied output matrix is stored as the embedding."""
    stored = run.model.origin.stored
    tied = stored.get("model.embed_tokens.weight") if path == "lm_head" else None
    return stored.get(f"{path}.weight", tied)


def _wrongly_unpacked(kind: str, site: Site[nn.Linear | nn.Embedding, str], x: Tensor) -> Tensor:
    weight = stored_weight(site.run, site.path)
    if weight is None or weight.kind != kind or weight.convert:
        return site.right(x)
    values = _unpacked(weight, CHANGES[site.value]).to(x.device)
    if isinstance(site.module, nn.Embedding):
        return F.embedding(x, values).double()
    if isinstance(site.module, Packed):
        return F.linear(x, values.to(x.dtype), site.module.bias)
    with changed(site.module, weight=values):
        return site.right(x)


def _has_kind(kind: str, run: Run, module: nn.Module) -> bool:
    return kind in run.stored_kinds


MISTAKES = tuple(
    Mistake(
        f"a {kind} weight that is unpacked wrongly: {{}}",
        (nn.Linear, nn.Embedding),
        partial(_wrongly_unpacked, kind),
        tuple(CHANGES),
        only_if=partial(_has_kind, kind),
    )
    for kind in LAYOUTS
)
