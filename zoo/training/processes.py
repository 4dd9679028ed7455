"""Starts accelerate, which spreads a run over processes and lowers its precision."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from refzoo.ops.errors import RefzooError, require


class Accelerator(Protocol):
    """What training uses of accelerate's class of this name, which publishes no types."""

    device: torch.device
    is_main_process: bool
    process_index: int
    num_processes: int
    gradient_accumulation_steps: int
    scaler: torch.GradScaler | None  # only in fp16

    def prepare(self, module: nn.Module, optimizer: Optimizer, /) -> tuple[nn.Module, Optimizer]: ...
    def no_sync(self, module: nn.Module, /) -> AbstractContextManager[None]: ...
    def backward(self, loss: Tensor, /) -> None: ...
    def clip_grad_norm_(self, weights: Iterable[nn.Parameter], max_norm: float, /) -> Tensor: ...
    def reduce(self, tensor: Tensor, reduction: str, /) -> Tensor: ...
    def wait_for_everyone(self) -> None: ...


@contextmanager
def accelerated(mixed_precision: str | None, device: torch.device | None) -> Iterator[Accelerator]:
    """With no `device`, it takes a GPU if there is one."""
    import accelerate
    from accelerate.state import AcceleratorState, is_initialized

    wants_cpu = device is not None and device.type == "cpu"
    on_cpu = wants_cpu or not torch.cuda.is_available()
    if on_cpu:
        require(mixed_precision != "fp16", "mixed precision in fp16 needs a GPU; use bf16")
    started_here = not is_initialized()
    try:
        accelerator: Accelerator = accelerate.Accelerator(cpu=on_cpu, mixed_precision=mixed_precision)
    except ValueError as error:
        raise RefzooError(f"accelerate cannot train with these settings: {error}") from None
    try:
        yield accelerator
    finally:
        # accelerate's state is global, and would bind the next run in a notebook to these settings.
        if started_here and accelerator.num_processes == 1:
            AcceleratorState._reset_state(reset_partial_state=True)
