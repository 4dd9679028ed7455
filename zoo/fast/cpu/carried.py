"""A tensor of a recurrent state, which each fused step replaces as the modules do."""

import torch
from torch import Tensor

from refzoo.ops import LayerState


class Carried:
    """A step reads the old tensor and writes a new one, so it can be undone, and changes none that a hook has seen.

    Two buffers take turns as the new tensor. `addresses` has those of the old and the new, for the instruction.
    """

    def __init__(self, state: LayerState, name: str) -> None:
        self._state = state
        self._name = name
        self._old: Tensor = getattr(state, name)
        self._buffers = [self._old.new_empty(self._old.shape) for _ in range(2)]
        self.addresses = torch.zeros(2, dtype=torch.int64)
        self._slots = self.addresses.numpy()  # Writing to these is ten times as fast.

    def advance(self) -> None:
        self._old = getattr(self._state, self._name).contiguous()
        first, second = self._buffers
        new = second if self._old is first else first
        self._slots[:] = self._old.data_ptr(), new.data_ptr()
        setattr(self._state, self._name, new)

    def undo(self) -> None:
        setattr(self._state, self._name, self._old)
