"""Starts accelerate, which spreads a run over processes and lowers its precision."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol, TypeVar, cast

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.extras import require_extra
from refzoo.ops.errors import RefzooError, require

from ..devices import Devices, is_one_device
from ..model import AnyModel, Model

T = TypeVar("T")


class Tracker(Protocol):
    def finish(self) -> None: ...


class Accelerator(Protocol):
    """What training uses of accelerate's class of this name, which publishes no types."""

    device: torch.device
    is_main_process: bool
    process_index: int
    num_processes: int
    gradient_accumulation_steps: int
    scaler: torch.GradScaler | None  # only in fp16
    log_with: list[object]  # the kinds of tracker that are installed, of those asked for
    trackers: list[Tracker]

    def prepare(
        self, module: nn.Module, optimizer: Optimizer, /, *, device_placement: list[bool]
    ) -> tuple[nn.Module, Optimizer]: ...
    def no_sync(self, module: nn.Module, /) -> AbstractContextManager[None]: ...
    def backward(self, loss: Tensor, /) -> None: ...
    def clip_grad_norm_(self, weights: Iterable[nn.Parameter], max_norm: float, /) -> Tensor: ...
    def reduce(self, tensor: Tensor, reduction: str, /) -> Tensor: ...
    def init_trackers(self, project_name: str, config: Mapping[str, object], /) -> None: ...
    def log(self, values: Mapping[str, object], /, step: int) -> None: ...
    def wait_for_everyone(self) -> None: ...


@contextmanager
def accelerated(
    mixed_precision: str | None, device: torch.device | None, log_with: Sequence[str] = (), folder: Path | None = None
) -> Iterator[Accelerator]:
    """With no `device`, it takes a GPU if there is one. The trackers of `log_with` write in `folder`."""
    import accelerate
    from accelerate.state import AcceleratorState, is_initialized

    wants_cpu = device is not None and device.type == "cpu"
    on_cpu = wants_cpu or not torch.cuda.is_available()
    if on_cpu:
        require(mixed_precision != "fp16", "mixed precision in fp16 needs a GPU; use bf16")
    started_here = not is_initialized()
    try:
        accelerator: Accelerator = accelerate.Accelerator(
            cpu=on_cpu, mixed_precision=mixed_precision, log_with=list(log_with) or None, project_dir=folder
        )
    except ValueError as error:
        raise RefzooError(f"accelerate cannot train with these settings: {error}") from None
    try:
        # accelerate passes over a tracker that is not installed.
        missing = set(log_with) - {"all", *map(str, accelerator.log_with)}
        require(not missing, f"log_with: install {' and '.join(sorted(missing))} first")
        yield accelerator
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()
        # accelerate's state is global, and would bind the next run in a notebook to these settings.
        if started_here and accelerator.num_processes == 1:
            AcceleratorState._reset_state(reset_partial_state=True)


def is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def require_one_device(model: AnyModel | Source, device: Devices | None, gpu_layers: int | None) -> None:
    """Every process would spread its copy over the same GPUs."""
    is_spread = gpu_layers is not None or not (device is None or is_one_device(device))
    is_split = isinstance(model, Model) and len(set(model.devices.values())) > 1
    cause = "each process of a launcher has one device"
    require(not (is_spread or is_split), f"{cause}; leave out gpu_layers, maps and auto, or start without the launcher")


def join_processes(device: torch.device) -> torch.device:
    """Connects the processes of a launcher. Gives this process's own device of that kind."""
    require_extra("train", "sharing rows among processes", only=["accelerate"])
    from accelerate import PartialState

    state = PartialState(cpu=device.type == "cpu")
    return device if device.type == "cpu" else cast(torch.device, state.device)


def _are_joined() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def own_share(items: Sequence[T]) -> Sequence[T]:
    """The processes take the items in turn."""
    return items[distributed.get_rank() :: distributed.get_world_size()] if _are_joined() else items


def gathered(own: T) -> list[T]:
    """What each process gives, in their order."""
    if not _are_joined():
        return [own]
    found = [own] * distributed.get_world_size()
    distributed.all_gather_object(found, own)
    return found
