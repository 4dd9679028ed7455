"""Shares work among the processes of `accelerate launch`."""

from collections.abc import Sequence
from typing import TypeVar

from torch import distributed

from refzoo.devices import Devices, is_one_device
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.shards import are_joined
from refzoo.model import AnyModel, Model
from refzoo.ops.errors import require

T = TypeVar("T")


def require_one_device(model: AnyModel | Source, device: Devices | None, gpu_layers: int | None) -> None:
    """Every process would spread its copy over the same GPUs."""
    is_spread = gpu_layers is not None or not (device is None or is_one_device(device))
    is_split = isinstance(model, Model) and len(set(model.devices.values())) > 1
    cause = "each process of a launcher has one device"
    require(not (is_spread or is_split), f"{cause}; leave out gpu_layers, maps and auto, or start without the launcher")


def own_share(items: Sequence[T]) -> Sequence[T]:
    """The processes take the items in turn."""
    return items[distributed.get_rank() :: distributed.get_world_size()] if are_joined() else items


def gathered(own: T) -> list[T]:
    """What each process gives, in their order."""
    if not are_joined():
        return [own]
    found = [own] * distributed.get_world_size()
    distributed.all_gather_object(found, own)
    return found
