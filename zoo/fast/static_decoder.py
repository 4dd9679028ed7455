"""A cache whose tensors never move, and a decode step on it that is compiled, captured as a CUDA graph, or both."""

from collections.abc import Callable, Mapping
from threading import Lock
from typing import NamedTuple

import torch
from torch import Tensor, nn

from refzoo.models import Decodable
from refzoo.ops import KeysValues

from .grouped_experts import group_experts
from .packed import Packed
from .snapshot import Snapshot
from .stand_ins import view_with, with_compiled_blocks

PREPARING = Lock()  # A process can capture only one graph at a time.


class Shortcuts(NamedTuple):
    """The options of `load` with these names."""

    cuda_graph: bool
    compile: bool


class StaticDecoder:
    """It serves one generation at a time. `prepare` must come before a step, and again unless `is_current`."""

    # `prepare` sets these.
    _settings: tuple[bool, str]
    _view: Callable[..., Tensor]  # the module, with grouped experts and perhaps compiled blocks
    _homes: list[dict[str, Tensor]]  # where each recurrent state is kept between steps
    _outline: list[object]
    _graph: torch.cuda.CUDAGraph | None
    _ids: Tensor  # the graph's input
    _logits: Tensor  # the graph's output

    def __init__(
        self, module: Decodable, batch: int, capacity: int, shortcuts: Shortcuts, bound: Mapping[str, object]
    ) -> None:
        self.module = module
        self.shortcuts = shortcuts
        self.bound = bound
        self.cache = module.new_cache(batch, capacity, static=True)
        self.obstacle: str | None = None  # why the plain modules must run instead
        # A step gives these states new tensors, where it writes keys and values in place.
        self._recurrent = [state for state in self.cache.states if state and type(state) is not KeysValues]
        self._snapshot: Snapshot | None = None  # It also keeps the graph's weights alive.

    def is_current(self) -> bool:
        if not (self._snapshot and self._snapshot.holds() and self._settings == self._torch_settings()):
            return False
        return bool(self.obstacle) or self._outline == self._outline_of_states()

    def clear(self) -> None:
        """Forgets every token. A mask would not hide an old NaN, so the keys and values go too."""
        self.cache.lengths.zero_()
        blank = self.module.new_cache(len(self.cache.lengths), 1)
        for state, new in zip(self.cache.states, blank.states, strict=True):
            if type(state) is KeysValues:
                state.keys.zero_()
                state.values.zero_()
            elif state and new:
                new.grow(self.cache.capacity)
                state.__dict__ = vars(new)

    def prepare(self, ids: Tensor) -> None:
        self._snapshot = None
        self._graph = None
        with PREPARING:
            self.obstacle = self._obstacle() or self._build(ids)
        self._settings = self._torch_settings()
        self._snapshot = Snapshot(self.module, is_deep=True)

    def __call__(self, ids: Tensor) -> Tensor:
        self._write_back()  # The plain modules may have run since the last step.
        if self._graph is None:
            return self._step(ids)
        self._ids.copy_(ids)
        self._graph.replay()
        return self._logits

    def _torch_settings(self) -> tuple[bool, str]:
        return torch.is_autocast_enabled(self.cache.lengths.device.type), torch.backends.cuda.matmul.fp32_precision

    def _obstacle(self) -> str | None:
        modules = list(self.module.modules())
        if any(map(_has_replaced_method, modules)):
            return "a module has had a method replaced"
        if torch.is_autocast_enabled(self.cache.lengths.device.type):
            return "autocast is on"  # A graph would outlive the weights that it has cast.
        if self.shortcuts.cuda_graph and len({weight.device for weight in self.module.parameters()}) > 1:
            return 'the model is on several devices, and a graph needs all of it on one, as with device="cuda"'
        matrices = [module.matrix for module in modules if isinstance(module, Packed)]
        if matrices and self.shortcuts.compile:
            return "packed weights cannot be compiled"
        if plain := sorted({matrix.kind for matrix in matrices if not matrix.fits_a_graph}):
            return f"no CUDA kernel serves the packed {', '.join(plain)}"
        return None

    def _build(self, ids: Tensor) -> str | None:
        """Gives the obstacle, if it meets one."""
        experts = group_experts(self.module)
        if experts is None:
            return "some experts are packed, wrapped or changed"  # A graph would replay one token's choice of them.
        self._view = view_with(self.module, experts)
        if self.shortcuts.compile:
            self._view = with_compiled_blocks(self._view)
        # These are copies, since a state may hold a tensor that a patch gave it.
        self._homes = [state.copy().tensors() for state in self._recurrent]
        self._outline = self._outline_of_states()
        self._write_back()
        if not (self.shortcuts.cuda_graph and ids.is_cuda):
            return self._warm_up(ids)

        # Libraries must set themselves up on the stream that is captured.
        self._ids = ids.clone()
        side = torch.cuda.Stream(ids.device)
        side.wait_stream(torch.cuda.current_stream(ids.device))
        with torch.cuda.stream(side):
            obstacle = self._warm_up(self._ids)
        torch.cuda.current_stream(ids.device).wait_stream(side)
        if obstacle := obstacle or self._obstacle():  # The warm-up has checked the packed kernels.
            return obstacle
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
            self._logits = self._step(self._ids)
        return None

    def _warm_up(self, ids: Tensor) -> str | None:
        """Takes a step and takes it back. Gives the obstacle, if it meets one."""
        lengths = self.cache.lengths.clone()
        saved = [state.copy() for state in self._recurrent]
        try:
            self._view(ids, cache=self.cache, **self.bound)
            return None if self._outline == self._outline_of_states() else "a layer's state has no fixed size"
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            first_line = f"{error}".strip().partition("\n")[0]
            return f"torch.compile failed ({type(error).__name__}: {first_line})"
        finally:
            self.cache.lengths.copy_(lengths)
            for state, before in zip(self._recurrent, saved, strict=True):
                state.__dict__ = vars(before)
            self._write_back()

    def _step(self, ids: Tensor) -> Tensor:
        logits = self._view(ids, cache=self.cache, **self.bound)[:, -1]
        self._write_back()
        return logits

    def _write_back(self) -> None:
        """Puts each recurrent state into the tensors that the graph reads."""
        for state, homes in zip(self._recurrent, self._homes, strict=True):
            for name, home in homes.items():
                if getattr(state, name) is not home:
                    setattr(state, name, home.copy_(getattr(state, name)))

    def _outline_of_states(self) -> list[object]:
        """All that a graph takes to be fixed: the shapes of their tensors, and their other values."""
        values = [value for state in self._recurrent for name, value in vars(state).items() if name != "_latest"]
        return [value.shape if isinstance(value, Tensor) else repr(value) for value in values]


def _has_replaced_method(module: nn.Module) -> bool:
    return any(callable(value) and hasattr(type(module), name) for name, value in vars(module).items())
