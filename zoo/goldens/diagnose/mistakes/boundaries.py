"""Mistakes that show from a boundary on: that of a tile of keys, of a chunk of the prompt, or of a cache or a table."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.ops import Attention

from .attention import masked_scores, seeing
from .mistake import Mistake, Site
from .rope import at_positions

USUAL_SIZES = (32, 64, 128, 16, 256, 8, 512, 4, 1024, 2048)  # Of sizes that give the same tensor, the first is named.
LIKELY_TILES = 2  # Where a failure starts at a usual size, it is rarely more than this many tiles in.
Visible = Callable[[Tensor, Tensor, int], Tensor]  # from the queries' slots [T, 1], the keys' [S] and a size


def sizes_up_to(first_wrong: int) -> list[int]:
    """A boundary lies at or before the first wrong position. Rounding may hide it for a while."""
    usual = [size for size in USUAL_SIZES if size <= first_wrong + 1]
    if first_wrong in usual:
        usual = [size for size in usual if size * LIKELY_TILES >= first_wrong]
    return list(dict.fromkeys([*usual, first_wrong] if first_wrong > 1 else usual))


def _usual_sizes_up_to(first_wrong: int) -> list[int]:
    return [size for size in sizes_up_to(first_wrong) if size in USUAL_SIZES]


def _hiding(
    cause: str, visible: Visible, in_steps: bool = False, sizes: Callable[[int], list[int]] = sizes_up_to
) -> Mistake:
    """Of the keys that the right mask shows, it sees only those that are `visible`."""

    def wrong(
        site: Site[Attention, int], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *bias: Tensor
    ) -> Tensor:
        shown = True if mask is None else mask[0]
        return seeing(lambda own, slots: visible(own, slots, site.value) & shown)(site, q, k, v, mask, *bias)

    return Mistake(cause, Attention, wrong, values_at=sizes, needs_whole_pass=True, in_steps=in_steps)


def _unmasked_tile(site: Site[Attention, int], *arguments: Tensor | None) -> Tensor:
    return seeing(lambda own, slots: slots // site.value <= own // site.value)(site, *arguments)


def _with_empty_slots(
    site: Site[Attention, int], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *bias: Tensor
) -> Tensor:
    spare = -k.shape[1] % site.value
    if bias:
        return site.right(q, k, v, mask, *bias)
    more_slots = (0, 0, 0, 0, 0, spare)
    shown = None if mask is None else F.pad(mask, (0, spare), value=True)
    return site.right(q, F.pad(k, more_slots), F.pad(v, more_slots), shown)


def _not_rescaled(part: str) -> Callable[..., Tensor]:
    """Each tile's exponentials stay relative to the largest score so far, in the output, in their sum or in both."""

    def wrong(
        site: Site[Attention, int], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *bias: Tensor
    ) -> Tensor:
        v = v.repeat_interleave(q.shape[2] // v.shape[2], 2)
        scores = masked_scores(site.module, q, k, mask)
        slots = torch.arange(k.shape[1], device=k.device)
        tile_ends = ((slots // site.value + 1) * site.value - 1).clamp(max=len(slots) - 1)
        peaks = scores.cummax(-1).values
        stale = (scores - peaks[..., tile_ends]).exp().nan_to_num()
        right = (scores - peaks[..., -1:]).exp()
        weights = (stale if "output" in part else right) / (stale if "sum" in part else right).sum(-1, keepdim=True)
        return torch.einsum("bths,bshd->bthd", weights, v).flatten(2)

    return wrong


def _lost_in_growing(site: Site[Attention, int], q: Tensor, k: Tensor, v: Tensor, *masks: Tensor | None) -> Tensor:
    is_later = torch.arange(k.shape[1], device=k.device) >= site.value
    kept = is_later[:, None, None]
    without_hooks = Attention(site.module.scale)
    return without_hooks(q, k * kept, v * kept, *masks).where(
        is_later[-q.shape[1] :, None], site.right(q, k, v, *masks)
    )


def _without_tail(site: Site[nn.Linear, int], x: Tensor) -> Tensor:
    width = x.shape[-1]
    return site.right(x * (torch.arange(width, device=x.device) < width - width % site.value))


_at_positions = partial(at_positions, values_at=_usual_sizes_up_to)
_in_tiles = partial(Mistake, needs_whole_pass=True)
MISTAKES = (
    # This is for a prompt that is longer than the ring. After a shorter one, a window gives the same tensors.
    _hiding("a cache of {:,} slots that wraps round", lambda own, slots, size: slots > own - size, in_steps=True),
    _in_tiles(
        "a cache that loses its content when it grows past {:,} slots",
        Attention,
        _lost_in_growing,
        values_at=sizes_up_to,
    ),
    _hiding(
        "attention that sees only its own chunk of {:,} tokens, and not the cache before it",
        lambda own, slots, size: slots >= own // size * size,
    ),
    _hiding(
        "a causal mask that starts again at 0 in each chunk of {:,} tokens",
        lambda own, slots, size: slots <= own % size,
    ),
    _hiding(
        "the first key skipped in each later tile of {:,}",
        lambda own, slots, size: (slots % size > 0) | (slots == 0),
    ),
    _hiding("the last key skipped in each tile of {:,}", lambda own, slots, size: slots % size < size - 1),
    _hiding(
        "the keys dropped past the last whole tile, or past a limit, of {:,}",
        lambda own, slots, size: slots < len(slots) // size * size,
        sizes=_usual_sizes_up_to,
    ),
    _hiding("attention that sees only the first {:,} keys", lambda own, slots, size: slots < size),
    _in_tiles("no causal mask within a tile of {:,}", Attention, _unmasked_tile, USUAL_SIZES[:6]),
    _in_tiles(
        "a last tile of keys that is not masked: its empty slots up to a multiple of {:,} are seen",
        Attention,
        _with_empty_slots,
        USUAL_SIZES[:6],
    ),
    *(
        _in_tiles(
            f"an online softmax that does not rescale its {part} between tiles of {{:,}}",
            Attention,
            _not_rescaled(part),
            values_at=sizes_up_to,
        )
        for part in ("output", "sum", "output and sum")
    ),
    _at_positions("RoPE positions that start again at 0 after {:,}", lambda positions, size: positions % size),
    _at_positions("RoPE positions that stop at a table of {:,}", lambda positions, size: positions.clamp(max=size - 1)),
    _at_positions(
        "RoPE positions that count twice the offset of each chunk of {:,}",
        lambda positions, size: positions + positions // size * size,
    ),
    Mistake(
        "a product that drops the tail of each row, as with whole groups of {:,}",
        nn.Linear,
        _without_tail,
        (32, 16, 8, 64, 128, 256, 4, 2),
    ),
)
