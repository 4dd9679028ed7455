"""The cache: each layer's state, and the bookkeeping of slots and positions that all layers share."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from .attention import length_mask
from .errors import RefzooError, require
from .placement import Placement
from .states import KeysValues, LayerState

# transformers takes an attention mask as the second argument, where these modules take positions.
NOT_A_MASK = "The second argument is `positions`; give an attention mask as mask=…"


class KVCache:
    """What the layers remember, for up to `capacity` tokens a row. The caller owns it.

    The constructor makes keys and values for every layer. A module's `new_cache` lets each layer make its own
    kind of state. Each row writes at its own next slot, `lengths[row]`, so rows can differ in length.

    A `static` cache always shows attention every slot: shapes never change, as a CUDA graph needs, and it is
    the caller who must stay within the capacity.
    """

    def __init__(
        self,
        layers: int,
        batch: int,
        capacity: int,
        heads: int,
        head_dim: int,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        static: bool = False,
    ) -> None:
        self.states: list[LayerState | None] = [
            KeysValues(batch, capacity, heads, head_dim, dtype, device) for _ in range(layers)
        ]
        self.lengths = torch.zeros(batch, dtype=torch.long, device=device)
        self.positions = torch.zeros(batch, capacity, dtype=torch.long, device=device)  # of the token in each slot
        self.capacity = capacity
        self.static = static
        # The slots that attention is shown. As an int, it is read without waiting for a GPU.
        self.span = capacity if static else 0
        self.is_empty = True  # A static cache's span does not tell.

    @classmethod
    def of_states(
        cls, states: Sequence[LayerState | None], batch: int, capacity: int, device: torch.device, static: bool
    ) -> Self:
        """`states` has an entry for each layer, which is None where the layer remembers nothing."""
        cache = cls(0, batch, capacity, 0, 0, device=device, static=static)
        cache.states = list(states)
        return cache

    @property
    def keys(self) -> tuple[Tensor, ...]:
        """[B, capacity, K, Dh] for each layer that attends."""
        return tuple(state.keys for state in self.states if isinstance(state, KeysValues))

    @property
    def values(self) -> tuple[Tensor, ...]:
        return tuple(state.values for state in self.states if isinstance(state, KeysValues))

    @property
    def can_rewind(self) -> bool:
        return all(state.can_rewind for state in self.states if state)

    def next_slots(self, count: int) -> Tensor:
        """[B, T]: where the next `count` tokens of every row go."""
        if not self.static and self.span + count > self.capacity:
            raise RefzooError(f"the cache holds {self.capacity} tokens a row, and {self.span + count} are needed")
        return self.lengths[:, None] + torch.arange(count, device=self.lengths.device)

    def claim(self, count: int) -> None:
        """Takes those slots, for the writes of one forward pass."""
        self.lengths += count
        self.is_empty = False
        if not self.static:
            self.span += count

    def rewind(self, lengths: int | Sequence[int]) -> None:
        """Keeps the first `lengths` tokens of each row, as for a return to a shared prefix."""
        kept = torch.as_tensor(lengths, device=self.lengths.device)
        held = self.lengths.tolist()
        one_a_row = kept.ndim <= 1 and kept.numel() in (1, len(held)) and not kept.is_floating_point()
        require(one_a_row, f"rewind takes a whole number, or one for each of the {len(held)} rows, not {lengths}")
        shorter = (kept >= 0) & (kept <= self.lengths)
        require(shorter.all(), f"cannot rewind rows of {held} cached tokens to {lengths}; a row can only get shorter")
        if not self.can_rewind and (kept != self.lengths).any():
            kinds = sorted({type(state).__name__ for state in self.states if state and not state.can_rewind})
            raise RefzooError(f"cannot rewind a {', '.join(kinds)}; keep cache.copy() at that point, and restore it")
        self.lengths.copy_(kept)
        self.is_empty = not kept.any()
        if not self.static:
            self.span = int(kept.max())

    def copy(self) -> Self:
        """A cache of its own, with all that this one holds now."""
        twin = copy.copy(self)
        twin.restore(self)
        return twin

    def restore(self, saved: "KVCache") -> None:
        """Returns to the point at which `saved` was copied. `saved` stays as it is, and can serve again."""
        kinds, saved_kinds = ([type(state) for state in cache.states] for cache in (self, saved))
        same = kinds == saved_kinds and len(self.lengths) == len(saved.lengths) and self.static == saved.static
        require(same, "restore takes a copy of this cache, and this one has other layers or rows")
        self.states = [state and state.copy() for state in saved.states]
        self.lengths = saved.lengths.clone()
        self.positions = saved.positions.clone()
        self.capacity = saved.capacity
        self.span = saved.span
        self.is_empty = saved.is_empty

    def grow(self, capacity: int) -> None:
        """Moves to larger buffers, one layer at a time."""
        for state in filter(None, self.states):
            state.grow(capacity)
        self.positions = F.pad(self.positions, (0, capacity - self.capacity))
        self.capacity = capacity


def place(
    ids: Tensor,
    positions: Tensor | None = None,
    mask: Tensor | None = None,
    cache: KVCache | None = None,
    lengths: Tensor | None = None,
) -> Placement:
    """Places `ids` [B, T] after the tokens in `cache`, whose slots it claims.

    Positions default to the slots. A mask [B, S] marks the real tokens among padding, and attention stays
    causal. A mask [B, T, S] is taken as it is. `lengths` [B] says that only each row's first tokens are
    real; the cache then takes in no others. Only under a mask [B, T, S] may positions start again.
    """
    if ids.ndim != 2 or (cache is not None and len(ids) != len(cache.lengths)):
        raise RefzooError(f"ids must be [batch, tokens], with the cache's batch size, not {list(ids.shape)}")
    batch, count = ids.shape
    require(count > 0, "ids must hold at least one token a row")
    keys = count
    if cache is not None:
        keys = cache.span if cache.static else cache.span + count
    if mask is not None:
        _check_mask(mask, batch, count, keys)
    if positions is not None:
        _check_positions(positions, batch, count)
    if lengths is not None and lengths.shape != (batch,):
        raise RefzooError(f"lengths must be [{batch}], one for each row, not {list(lengths.shape)}")

    slots = torch.arange(count, device=ids.device)[None] if cache is None else cache.next_slots(count)
    has_positions = positions is not None
    positions, mask, lengths = [None if held is None else held.to(slots.device) for held in (positions, mask, lengths)]
    positions = (slots if positions is None else positions).expand(batch, count)
    key_positions = positions
    if cache is not None:
        key_positions = cache.positions.scatter_(1, slots, positions.long())[:, :keys]

    real = None if lengths is None else length_mask(lengths, count)
    if mask is None or mask.ndim == 3:
        # A single token may be a step that is captured as a graph, and is then replayed at other slots.
        from_start = not has_positions and (cache is None or (count > 1 and cache.is_empty))
        sees = None if mask is None else mask.bool()
        placement = Placement(positions, slots, key_positions, real, sees=sees, from_start=from_start)
    else:
        unmasked = mask.bool().gather(1, slots.expand(batch, count))
        placement = Placement(
            positions, slots, key_positions, unmasked if real is None else real & unmasked, mask.bool()
        )
    if has_positions and placement.sees is None:
        _check_rising(placement, is_step=cache is not None and (cache.static or count == 1))
    if cache is not None:
        cache.claim(count)
        if real is not None:
            cache.lengths -= (~real).sum(1)
    return placement


def _check_mask(mask: Tensor, batch: int, count: int, keys: int) -> None:
    shapes = [(batch, keys), (batch, count, keys), (1, count, keys)]
    if mask.shape not in shapes or mask.is_floating_point():
        raise RefzooError(f"the mask must be boolean, {shapes[0]} or {shapes[1]}, not {mask.dtype} {tuple(mask.shape)}")


def _check_positions(positions: Tensor, batch: int, count: int) -> None:
    fits = positions.shape in ((batch, count), (1, count), (count,), (batch, 1), (1, 1), (1,), ())
    if positions.dtype == torch.bool or not fits:
        raise RefzooError(f"positions must be numbers [{batch}, {count}], not {list(positions.shape)}. {NOT_A_MASK}")


def _check_rising(placement: Placement, is_step: bool) -> None:
    """Positions that start again mean texts packed into one row, of which each would see the ones before it."""
    keys = placement.key_positions.float()
    if placement.real_keys is not None:
        keys = keys.where(placement.real_keys, -torch.inf)
    highest_before = F.pad(keys.cummax(1).values, (1, 0), value=-torch.inf)
    rises = placement.positions > highest_before.gather(1, placement.slots.expand_as(placement.positions))
    if placement.real is not None:
        rises |= ~placement.real
    cause = "positions must rise along each row, since a token sees all earlier ones"
    message = f"{cause}; give each text its own row, or say who sees whom with a mask [B, T, S]. {NOT_A_MASK}"
    if torch.compiler.is_compiling() or (is_step and not rises.is_cpu):
        torch._assert_async(rises.all(), message)  # A graph or a decode step cannot wait for the answer.
    else:
        require(rises.all(), message)
