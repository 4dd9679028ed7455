"""What a layer remembers of the tokens so far."""

import copy
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from .errors import require
from .placement import Placement


class LayerState:
    """One layer's part of a cache. A subclass keeps its tensors as attributes, each with the batch axis first."""

    can_rewind: ClassVar[bool] = False  # True where dropping the last tokens takes no more than a shorter length
    _latest: Placement | None = None

    def begin(self, placement: Placement) -> None:
        """A subclass calls this before it takes a pass's tokens in."""
        once = "a layer ran twice in one pass with one part of the cache; give each run its own place in `layers`"
        require(placement is not self._latest, once)
        self._latest = placement

    def grow(self, capacity: int) -> None:
        """Makes room for `capacity` tokens a row. A state of fixed size needs none."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def copy(self) -> Self:
        twin = copy.copy(self)
        vars(twin).update({name: tensor.clone() for name, tensor in self.tensors().items()})
        return twin


class KeysValues(LayerState):
    """Attention's keys and values, each [B, capacity, K, Dh]."""

    can_rewind = True

    def __init__(
        self, batch: int, capacity: int, heads: int, head_dim: int, dtype: torch.dtype, device: torch.device | str
    ) -> None:
        # Each head's slots lie together, which is how attention reads them.
        self.keys = torch.zeros(batch, heads, capacity, head_dim, dtype=dtype, device=device).transpose(1, 2)
        self.values = torch.zeros_like(self.keys)
        self.rows = torch.arange(batch, device=device)[:, None]

    def extend(self, k: Tensor, v: Tensor, placement: Placement) -> tuple[Tensor, Tensor]:
        """Stores k, v [B, T, K, Dh]. Gives all keys and values so far, [B, S, K, Dh]."""
        self.begin(placement)
        self.keys[self.rows, placement.slots] = k.to(self.keys.dtype)
        self.values[self.rows, placement.slots] = v.to(self.values.dtype)
        span = placement.key_positions.shape[1]
        return self.keys[:, :span], self.values[:, :span]

    def grow(self, capacity: int) -> None:
        batch, old_capacity, heads, head_dim = self.keys.shape
        larger = KeysValues(batch, capacity, heads, head_dim, self.keys.dtype, self.keys.device)
        larger.keys[:, :old_capacity] = self.keys
        larger.values[:, :old_capacity] = self.values
        self.keys, self.values = larger.keys, larger.values


class Mixer(nn.Module):
    """A module through which a token reaches later tokens. Every other module of a backbone acts on each token alone.

    Its forward takes a `Placement`, and the state that `new_state` made or None. Padding must not reach that state.
    """

    obeys_masks: ClassVar[bool] = False  # True where a mask [B, T, S] alone decides which tokens reach which

    def new_state(self, batch: int, capacity: int, dtype: torch.dtype) -> LayerState:
        """The state before the first token, on this module's device. `dtype` is that of the residual stream."""
        raise NotImplementedError
