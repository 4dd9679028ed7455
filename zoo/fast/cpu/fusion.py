"""Translates modules into a program for a decode step, in which Python then only chooses experts.

Each method restates the forward of one exact class, for one token a row. `fusions/` does the same for the blocks
and models of each family. Whatever they do not list makes the model `Unfusable`.
"""

import copy
from collections.abc import Callable
from typing import Self, TypeVar, cast

import torch
from torch import Tensor, nn

from refzoo.loaders.edits import plain_class, replaced_method
from refzoo.ops import Attention, GatedFeedForward, KeysValues, KVCache, LayerState, Placement, RMSNorm, Rotate
from refzoo.ops.cache import place
from refzoo.ops.watching import is_watched

from ..matrices import Descriptor
from ..packed import Packed
from ..snapshot import CodeSnapshot, parts_of
from .program import Op, Program
from .restated import change_in, sources_of

Kind = TypeVar("Kind", bound=nn.Module)


class Unfusable(Exception):
    """The model has a part that only the modules can run. The message says which."""


class Fusion:
    """Buffers are float32 [B, width]. `start` fills the first of them, and the program turns that into `logits`."""

    start: Callable[[Tensor, Placement], None]
    logits: Tensor

    def __init__(self, root: nn.Module, cache: KVCache, code: CodeSnapshot) -> None:
        self.program = Program()
        self.cache = cache
        self.code = code
        self.batch = len(cache.lengths)
        self._earlier: list[Callable[[], None]] = []  # what runs before `program`
        self._paths: dict[nn.Module, str] = {}
        self._buffers: dict[tuple[str, int, int], Tensor] = {}
        self._checked_sources: set[str] = set()
        self.admit(root)

    def __call__(self, ids: Tensor) -> Tensor:
        """An expert may turn out to be `Unfusable` only here. The cache has then taken the token."""
        self.start(ids, place(ids, cache=self.cache))
        for stage in self._earlier:
            stage()
        self.program.run()
        return self.logits.clone()

    def admit(self, module: nn.Module, path: str = "") -> None:
        """Learns the paths of the module's parts, of which none may be watched or in training."""
        for part_path, part in parts_of(module, path):
            self._paths[part] = part_path or "the model"
            if is_watched([part]):
                raise Unfusable("a hook watches a module")
            self.need(not part.training, part, "is in training mode")

    def path_of(self, module: nn.Module) -> str:
        return self._paths[module]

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
            raise Unfusable(f"{self._paths[module]} {otherwise}")

    def exact(self, module: nn.Module, kind: type[Kind]) -> Kind:
        """`module`, if it runs the very code of `kind` that was restated."""
        self.need(plain_class(module) is kind, module, f"is a {type(module).__name__}, which it does not know")
        method = replaced_method(module)
        self.need(not method, module, f"has a replaced {method}")
        for source in sorted(sources_of(kind) - self._checked_sources):
            self._checked_sources.add(source)
            change = change_in(source)
            self.need(not change, module, f"runs code from {source}, {change}")
        return cast(Kind, module)

    def buffer(self, name: str, width: int) -> Tensor:
        """Layers share their buffers, which so stay in the processor's cache."""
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
            self.need(layer.matrix.column_order is None, layer, "keeps its columns in another order")
        else:
            kind = "F32"
            rows = len(layer.weight)
            descriptor = Descriptor(self.weights(layer, layer.weight, rows, x.shape[1]), None, None, rows, x.shape[1])
        fits = descriptor.columns == x.shape[1] and (residual is None or descriptor.rows == residual.shape[1])
        self.need(fits, layer, "does not fit its neighbours' widths")
        bias = None if layer.bias is None else self.weights(layer, layer.bias, descriptor.rows)
        y = self.buffer(name, descriptor.rows)
        self.program.product(kind, descriptor, x, y, bias, residual, wait)
        return y

    def rms_norm(self, module: nn.Module, x: Tensor, width: int, name: str = "normed", wait: bool = True) -> Tensor:
        """Over each run of `width` channels."""
        norm = self.exact(module, RMSNorm)
        weight = self.weights(norm, norm.weight, width)
        y = self.buffer(name, x.shape[1])
        self.program.add(Op.NORM, x, y, x.numel() // width, width, weight, None, float(norm.eps), wait=wait)
        return y

    def layer_norm(self, module: nn.Module, x: Tensor) -> Tensor:
        norm = self.exact(module, nn.LayerNorm)
        self.need(norm.weight is not None and norm.bias is not None, norm, "lacks its weight or its bias")
        width = x.shape[1]
        weight, bias = (self.weights(norm, tensor, width) for tensor in (norm.weight, norm.bias))
        y = self.buffer("normed", width)
        self.program.add(Op.NORM, x, y, self.batch, width, weight, bias, float(norm.eps))
        return y

    def activate(self, module: nn.Module, x: Tensor, partner: Tensor | None = None) -> Tensor:
        """In place, and times `partner` if that is given."""
        is_silu = isinstance(module, nn.SiLU)
        self.exact(module, nn.SiLU if is_silu else nn.ReLU)
        self.need(partner is None or partner.shape == x.shape, module, "does not fit its partner's width")
        self.program.add(Op.ACTIVATE, x, x.numel(), partner, is_silu)
        return x

    def gated_feed_forward(self, module: nn.Module, x: Tensor, residual: Tensor | None = None) -> Tensor:
        mlp = self.exact(module, GatedFeedForward)
        self.exact(mlp.gated, nn.Identity)
        gate = self.linear(mlp.gate_proj, x, "gate", wait=False)
        up = self.linear(mlp.up_proj, x, "up")
        return self.linear(mlp.down_proj, self.activate(mlp.act_fn, gate, up), residual=residual)

    def rotate(self, module: nn.Module, x: Tensor, head_dim: int, cos: Tensor, sin: Tensor, wait: bool = True) -> None:
        """In place."""
        self.need(self.exact(module, Rotate).pairing == "half", module, "turns adjacent pairs")
        pairs = cos.shape[1]
        self.need(2 * pairs <= head_dim, module, "turns more channels than a head has")
        self.program.add(Op.ROTATE, x, self.batch, x.shape[1] // head_dim, head_dim, pairs, cos, sin, wait=wait)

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
        self.program.add(Op.ATTEND, q, out, *sizes, float(attention.scale), lengths, keys, values, *strides, window)
        return out

    def attend_to_cache(
        self, module: nn.Module, state: LayerState | None, q: Tensor, k: Tensor, v: Tensor, window: int | None = None
    ) -> Tensor:
        """Stores k and v in each row's newest slot, and then attends. In a decode loop, positions are slots."""
        if type(state) is not KeysValues:
            raise Unfusable(f"{self._paths[module]} keeps a {type(state).__name__}")
        lengths = self.cache.lengths
        for new, held, wait in ((k, state.keys, False), (v, state.values, True)):
            _, _, shared, head_dim = held.shape
            self.need(new.shape[1] == shared * head_dim, module, "is given keys or values that do not fit the cache")
            self.program.add(Op.STORE, new, self.batch, shared, head_dim, lengths, held, *held.stride()[:3], wait=wait)
        return self.attend(module, q, state.keys, state.values, lengths, window)
