"""Translates modules into a program for a decode step, in which Python then only chooses experts.

Each method reimplements the forward of one exact class, for one token a row. `fusions.py` does the same for the blocks
and models of each family. Whatever they do not list makes the model `Unfusable`.
"""

import copy
from collections.abc import Callable
from typing import Self, TypeVar, cast

import torch
from torch import Tensor, nn

from refzoo.fast.cpu import instructions
from refzoo.fast.cpu.attention_instruction import attend
from refzoo.fast.cpu.instructions import Activation
from refzoo.fast.cpu.program import Program
from refzoo.fast.cpu.races import fastest_streams
from refzoo.fast.matrices import Descriptor
from refzoo.fast.packed import Packed
from refzoo.fast.snapshot import parts_of
from refzoo.loaders.edits import plain_class, replaced_method
from refzoo.ops import Attention, GatedFeedForward, KeysValues, KVCache, LayerState, Placement, Rotate
from refzoo.ops.cache import place
from refzoo.ops.norms import OffsetRMSNorm, RMSNorm
from refzoo.ops.watching import is_watched

from .restated import change_in, sources_of

Kind = TypeVar("Kind", bound=nn.Module)
ACTIVATIONS: dict[type[nn.Module], Activation] = {
    nn.ReLU: Activation.RELU,
    nn.SiLU: Activation.SILU,
    nn.Sigmoid: Activation.SIGMOID,
}


class Unfusable(Exception):
    """The model has a part that only the modules can run. The message says which."""


class Carried:
    """A tensor of a recurrent state. A step writes a new one, so it can be undone and changes none that a hook saw.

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


class Fusion:
    """Buffers are float32 [B, width]. `start` fills the first of them, and the program turns that into `logits`."""

    start: Callable[[Tensor, Placement], None]
    logits: Tensor

    def __init__(self, root: nn.Module, cache: KVCache) -> None:
        self.program = Program()
        self.cache = cache
        self.batch = len(cache.lengths)
        self._earlier: list[Callable[[], None]] = []  # what runs before `program`
        self._carried: list[Carried] = []
        self.paths: dict[nn.Module, str] = {}
        self._buffers: dict[tuple[str, int, int], Tensor] = {}
        self._checked_sources: set[str] = set()
        self.admit(root)

    def __call__(self, ids: Tensor) -> Tensor:
        """An expert may turn out to be `Unfusable` only here. The step is then undone."""
        self.start(ids, place(ids, cache=self.cache))
        for carried in self._carried:
            carried.advance()
        try:
            for stage in self._earlier:
                stage()
        except Unfusable:
            self.undo()
            raise
        self.program.run()
        return self.logits.clone()

    def undo(self) -> None:
        """Takes the latest step out of the cache, which `rewind` could not do for a recurrent state."""
        self.cache.lengths -= 1
        self.cache.span -= 1
        for carried in self._carried:
            carried.undo()

    def carry(self, module: nn.Module, state: LayerState, name: str, *shape: int) -> Tensor:
        """For a tensor of `state` that each step replaces: where the addresses of the old and the new are kept."""
        held = state.tensors()[name]
        is_plain = held.is_cpu and held.dtype == torch.float32 and held.shape == (self.batch, *shape)
        self.need(is_plain, module, f"keeps a {name} that is not plain float32 of the shape {list(shape)}")
        self._carried.append(Carried(state, name))
        return self._carried[-1].addresses

    def admit(self, module: nn.Module, path: str = "") -> None:
        """Learns the paths of the module's parts, of which none may be watched or in training."""
        for part_path, part in parts_of(module, path):
            self.paths[part] = part_path or "the model"
            if is_watched([part]):
                raise Unfusable("a hook watches a module")
            self.need(not part.training, part, "is in training mode")

    def pause_for(self, stage: Callable[[], None]) -> None:
        """In each step, `stage` runs after the instructions so far and before those that follow."""
        self._earlier += [self.program.run, stage]
        self.program = Program()

    def for_one_row(self) -> Self:
        """A fusion with an empty program, which a stage can run on one row at a time."""
        fusion = copy.copy(self)
        fusion.program = Program()
        fusion.batch = 1
        return fusion

    def need(self, condition: object, module: nn.Module, otherwise: str) -> None:
        if not condition:
            raise Unfusable(f"{self.paths[module]} {otherwise}")

    def exact(self, module: nn.Module, *kinds: type[Kind]) -> Kind:
        """`module`, if it runs exactly the code of one of `kinds` that the fused step reimplements."""
        kind = plain_class(module)
        self.need(kind in kinds, module, f"is a {type(module).__name__}, which has no fused form")
        method = replaced_method(module)
        self.need(not method, module, f"has a replaced {method}")
        for source in sorted(sources_of(kind) - self._checked_sources):
            self._checked_sources.add(source)
            change = change_in(source)
            self.need(not change, module, f"runs code from {source}, {change}")
        return cast(Kind, module)

    def buffer(self, name: str, width: int) -> Tensor:
        """Layers share their buffers, so that these stay in the processor's cache."""
        key = (name, self.batch, width)
        if key not in self._buffers:
            self._buffers[key] = torch.empty(self.batch, width, dtype=torch.float32)
        return self._buffers[key]

    def weights(self, module: nn.Module, tensor: Tensor, *shape: int) -> Tensor:
        """The program reads raw memory, so a tensor must be laid out just as it expects."""
        is_plain = tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()
        self.need(is_plain and type(tensor) in (Tensor, nn.Parameter), module, "has a weight that is not plain float32")
        self.need(tensor.shape == shape, module, f"has a weight of the shape {list(tensor.shape)}")
        return tensor

    def linear(
        self, module: nn.Module, x: Tensor, name: str = "", residual: Tensor | None = None, wait: bool = True
    ) -> Tensor:
        """The product, in the buffer `name`. It is also added to `residual`, if that is given."""
        layer = self.exact(module, nn.Linear)
        if isinstance(layer, Packed):
            kind = layer.matrix.kind
            descriptor = layer.matrix.descriptor
            if descriptor is None:
                raise Unfusable(f"there is no kernel for {kind}")
            if layer.matrix.column_order is not None and descriptor.columns == x.shape[1]:
                x = self.gather(x, layer.matrix.column_order.argsort(), "in the file's order")
        else:
            kind = "F32"
            rows = len(layer.weight)
            descriptor = Descriptor(self.weights(layer, layer.weight, rows, x.shape[1]), None, None, rows, x.shape[1])
        fits = descriptor.columns == x.shape[1] and (residual is None or descriptor.rows == residual.shape[1])
        self.need(fits, layer, "does not fit its neighbours' widths")
        bias = None if layer.bias is None else self.weights(layer, layer.bias, descriptor.rows)
        y = self.buffer(name, descriptor.rows)
        streams = fastest_streams(kind, len(x), descriptor.rows * descriptor.columns)
        self.program.product(kind, descriptor, x, y, bias, residual, wait, streams)
        return y

    def rms_norm(self, module: nn.Module, x: Tensor, width: int, name: str = "normed", wait: bool = True) -> Tensor:
        """Over each run of `width` channels. The weight may be kept as its offset from 1."""
        has_offset = isinstance(module, OffsetRMSNorm)
        norm = self.exact(module, OffsetRMSNorm) if has_offset else self.exact(module, RMSNorm)
        weight = self.weights(norm, norm.weight, width)
        return self.scaled_norm(x, weight, norm.eps, name, offset=has_offset, wait=wait)

    def scaled_norm(
        self, x: Tensor, weight: Tensor, eps: float, name: str, offset: int = 0, mean: bool = True, wait: bool = True
    ) -> Tensor:
        """(offset + weight) · x / sqrt(mean(x²) + eps), over runs as long as `weight`. Without `mean`, Σx²."""
        width = len(weight)
        y = self.buffer(name, x.shape[1])
        rows = x.numel() // width
        divisor = width if mean else 1
        self.program.add(instructions.norm, x, y, rows, width, weight, offset, divisor, None, float(eps), wait=wait)
        return y

    def gather(self, x: Tensor, chosen: Tensor, name: str, wait: bool = True) -> Tensor:
        """x[:, chosen], in the buffer `name`."""
        indices = chosen.flatten().long().contiguous()
        y = self.buffer(name, len(indices))
        self.program.add(instructions.gather, x, y, self.batch, x.shape[1], indices, len(indices), wait=wait)
        return y

    def layer_norm(self, module: nn.Module, x: Tensor) -> Tensor:
        norm = self.exact(module, nn.LayerNorm)
        self.need(norm.weight is not None and norm.bias is not None, norm, "lacks its weight or its bias")
        width = x.shape[1]
        weight, bias = (self.weights(norm, tensor, width) for tensor in (norm.weight, norm.bias))
        y = self.buffer("normed", width)
        self.program.add(instructions.norm, x, y, self.batch, width, weight, 0, width, bias, float(norm.eps))
        return y

    def activate(self, module: nn.Module, x: Tensor, partner: Tensor | None = None) -> Tensor:
        """In place, and times `partner` if that is given."""
        kind = type(self.exact(module, *ACTIVATIONS))
        self.need(partner is None or partner.shape == x.shape, module, "does not fit its partner's width")
        self.program.add(instructions.activate, x, x.numel(), partner, ACTIVATIONS[kind])
        return x

    def gated_feed_forward(
        self, module: nn.Module, x: Tensor, name: str = "", residual: Tensor | None = None
    ) -> Tensor:
        mlp = self.exact(module, GatedFeedForward)
        self.exact(mlp.gated, nn.Identity)
        gate = self.linear(mlp.gate_proj, x, "gate", wait=False)
        up = self.linear(mlp.up_proj, x, "up")
        return self.linear(mlp.down_proj, self.activate(mlp.act_fn, gate, up), name, residual)

    def rotate(self, module: nn.Module, x: Tensor, head_dim: int, cos: Tensor, sin: Tensor, wait: bool = True) -> None:
        """In place."""
        self.need(self.exact(module, Rotate).pairing == "half", module, "rotates adjacent pairs")
        pairs = cos.shape[1]
        self.need(2 * pairs <= head_dim, module, "rotates more channels than a head has")
        self.program.add(
            instructions.rotate, x, self.batch, x.shape[1] // head_dim, head_dim, pairs, cos, sin, wait=wait
        )

    def attend(
        self, module: nn.Module, q: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, window: int | None = None
    ) -> Tensor:
        """Each row's query over its first `lengths` keys and values [B, S, K, Dh], or the last `window` of those."""
        attention = self.exact(module, Attention)
        self.exact(attention.probs, nn.Identity)
        batch, _, shared, head_dim = keys.shape
        alike = keys.shape == values.shape and keys.stride() == values.stride() and keys.dtype == values.dtype
        is_plain = keys.is_cpu and keys.dtype == torch.float32 and keys.stride(3) == 1
        fits = batch == self.batch and q.shape[1] % (shared * head_dim) == 0
        self.need(alike and is_plain and fits, attention, "is given keys and values that are not plain float32")
        is_count = window is None or (type(window) is int and 0 < window < 2**63)
        self.need(is_count, attention, f"is given a window of {window!r}")
        out = self.buffer("attended", q.shape[1])
        sizes = (self.batch, q.shape[1] // head_dim, shared, head_dim)
        strides = keys.stride()[:3]
        self.program.add(attend, q, out, *sizes, float(attention.scale), lengths, keys, values, *strides, window)
        return out

    def attend_to_cache(
        self, module: nn.Module, state: LayerState | None, q: Tensor, k: Tensor, v: Tensor, window: int | None = None
    ) -> Tensor:
        """Stores k and v in each row's newest slot, and then attends. In a decode loop, positions are slots."""
        if type(state) is not KeysValues:
            raise Unfusable(f"{self.paths[module]} keeps a {type(state).__name__}")
        lengths = self.cache.lengths
        for new, held, wait in ((k, state.keys, False), (v, state.values, True)):
            _, _, shared, head_dim = held.shape
            self.need(new.shape[1] == shared * head_dim, module, "is given keys or values that do not fit the cache")
            self.program.add(
                instructions.store, new, self.batch, shared, head_dim, lengths, held, *held.stride()[:3], wait=wait
            )
        return self.attend(module, q, state.keys, state.values, lengths, window)
