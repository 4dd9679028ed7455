"""Spreading a model over devices: from `gpu_layers`, a map of module paths or "auto" to a device for each part."""

import warnings
from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeGuard

import torch
from torch import nn

from refzoo.loaders.device_map import CPU, Device, DeviceMap, Devices
from refzoo.loaders.memory import free_memory
from refzoo.loaders.plain_numbers import plain
from refzoo.models.parts import blocks_of, movable_parts
from refzoo.ops.errors import RefzooError, blame, require
from refzoo.ops.experts import ExpertList

from .patterns import select

FILLED_SHARE = 0.8  # "auto" leaves the rest of a GPU's free memory for the cache and the activations.

Sizes = Callable[[DeviceMap], Mapping[str, int]]  # It gives each tensor's bytes, which can depend on its device.


@dataclass(frozen=True)
class Spread:
    """What a user has asked for. It is checked before any file is read."""

    by_pattern: Mapping[str, torch.device]
    gpus: Sequence[torch.device] = ()  # those that `gpu_layers` or "auto" may use
    gpu_layers: int | None = None
    is_auto: bool = False

    @property
    def devices(self) -> list[torch.device]:
        """Every device that a part may be put on."""
        has_rest = self.is_auto or self.gpu_layers is not None
        return [*self.by_pattern.values(), *self.gpus, *([CPU] if has_rest else [])]

    def device_map(self, module: nn.Module, sizes: Sizes) -> DeviceMap:
        """`module` is still on the meta device."""
        if self.is_auto:
            return _filling(module, self.gpus, sizes)
        base = DeviceMap() if self.gpu_layers is None else _last_layers(module, self.gpu_layers, self.gpus)
        with blame("device"):
            return _by_patterns(module, self.by_pattern, base)


def parse_spread(device: Devices, gpu_layers: int | None = None) -> Spread:
    if device == "auto":
        require(gpu_layers is None, 'the device "auto" counts the layers itself; leave out gpu_layers')
        return Spread({}, _all_gpus() if torch.cuda.device_count() else [], is_auto=True)
    by_pattern = {"": parse_device(device)} if is_one_device(device) else _parse_map(device)
    if gpu_layers is None:
        return Spread(by_pattern)
    count = plain(gpu_layers)
    if type(count) is not int:
        raise RefzooError(f"gpu_layers must be a whole number, or -1 for all, not {gpu_layers!r}")
    chosen = by_pattern.pop("", CPU)
    if count == 0:
        return Spread(by_pattern, [], count)
    is_one_gpu = chosen.type != "cpu" and chosen.index is not None
    with blame("gpu_layers"):
        return Spread(by_pattern, [chosen] if is_one_gpu else _all_gpus(), count)


def _all_gpus() -> list[torch.device]:
    """Where there is none, `parse_device` says so."""
    return [parse_device(f"cuda:{number}") for number in range(max(1, torch.cuda.device_count()))]


def parse_device(device: Device) -> torch.device:
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        raise RefzooError(f"the device must be cpu, cuda or cuda:N, not {device!r}") from None
    require(parsed.type in ("cpu", "cuda"), f"the device must be cpu, cuda or cuda:N, not {device!r}")
    if parsed.type == "cuda":
        count = torch.cuda.device_count()
        require((parsed.index or 0) < count, f"the device {parsed} is not available: PyTorch sees {count} CUDA devices")
    return CPU if parsed.type == "cpu" else parsed


def is_one_device(device: Devices) -> TypeGuard[Device]:
    is_written_map = isinstance(device, str) and bool({"=", ","} & set(device))
    return not (isinstance(device, Mapping) or is_written_map or device == "auto")


def _parse_map(device: Devices) -> dict[str, torch.device]:
    """It may be written as "cuda,*.experts=cpu". A number stands for that GPU."""
    if isinstance(device, Mapping):
        device = ",".join(f"{path}={name}" for path, name in device.items())
    by_pattern: dict[str, torch.device] = {}
    for entry in str(device).split(","):
        path, _, name = (text.strip() for text in entry.rpartition("="))
        require(path not in by_pattern, f"{device!r} gives {path or 'the whole model'} two devices; write PATH=DEVICE")
        by_pattern[path] = parse_device(f"cuda:{name}" if name.isdecimal() else name)
    return by_pattern


def _last_layers(module: nn.Module, count: int, gpus: Sequence[torch.device]) -> DeviceMap:
    """As in llama.cpp, there is a slot for each block and then one for the output, and the last `count` go to GPUs."""
    blocks = blocks_of(module)
    slots = len(blocks) + 1
    on_gpus = slots if count < 0 else min(count, slots)
    by_slot = [CPU] * (slots - on_gpus)
    # Each GPU gets a run of the slots, in proportion to its free memory.
    bounds = list(accumulate(max(1, free_memory(gpu)) for gpu in gpus))
    by_slot += [gpus[bisect(bounds, slot * bounds[-1] / on_gpus)] for slot in range(on_gpus)]
    devices = DeviceMap.all_on(CPU)
    slot = 0
    for path, part in _whole_parts(module).items():
        # A table's rows are only looked up, which a GPU would not speed up.
        devices[path] = CPU if isinstance(part, nn.Embedding) else by_slot[slot]
        if path in blocks:
            slot += 1
    return devices


def _filling(module: nn.Module, gpus: Sequence[torch.device], sizes: Sizes) -> DeviceMap:
    """Fills the GPUs in turn, from the first part on. No layer is split, and the rest goes to the CPU."""
    if not gpus:
        return DeviceMap.all_on(CPU)
    parts = _whole_parts(module)
    needed = dict.fromkeys(parts, 0)
    for name, size in sizes(DeviceMap.all_on(gpus[0])).items():
        needed[next(path for path in parts if name.startswith(f"{path}."))] += size
    devices = DeviceMap.all_on(CPU)
    waiting = list(parts)
    for gpu in gpus:
        room = FILLED_SHARE * free_memory(gpu)
        while waiting and needed[waiting[0]] <= room:
            room -= needed[waiting[0]]
            devices[waiting.pop(0)] = gpu
    for path, user in _last_users(module).items():  # A tied weight was counted where it is first used.
        devices[user] = devices.of(path)
    return devices


def _by_patterns(module: nn.Module, by_pattern: Mapping[str, torch.device], base: DeviceMap) -> DeviceMap:
    """What the patterns do not cover stays as in `base`. A plain path wins over a pattern that also matches it."""
    if by_pattern.keys() == {""}:
        return DeviceMap(by_pattern)
    paths = [path for path, _ in module.named_modules() if path]
    stated = DeviceMap()
    for pattern in sorted(by_pattern, key=lambda pattern: not {"*", "?"} & set(pattern)):
        numbered = torch.empty(0, device=by_pattern[pattern]).device  # "cuda" and "cuda:0" must count as one.
        stated |= dict.fromkeys(select(paths, pattern) if pattern else [""], numbered)

    devices = DeviceMap()
    for path in movable_parts(module):
        device = stated.find(path) or base.find(path)
        if device is None:
            raise RefzooError(f'no device is given for {path}; name it too, or give the path "" a device for the rest')
        devices[path] = device
    for path, device in stated.items():
        advice = "a layer must be on one device, and only its mlp.experts can be on another"
        require(devices.find(path) in (None, device), f"{path} cannot be on {device} by itself: {advice}")
    for path, user in _last_users(module).items():
        if stated.find(path) not in (None, devices[user]):
            warnings.warn(f"{path} and {user} share one weight, so both go to {devices[user]}", stacklevel=2)
        devices[path] = devices[user]
    return devices


def _whole_parts(module: nn.Module) -> dict[str, nn.Module]:
    return {path: part for path, part in movable_parts(module).items() if not isinstance(part, ExpertList)}


def _last_users(module: nn.Module) -> dict[str, str]:
    """For each part whose weight a later one shares, the path of that one. They must share a device to stay tied."""
    first_users: dict[nn.Parameter, str] = {}
    users = {}
    for path, part in _whole_parts(module).items():
        for weight in part.parameters(recurse=False):
            if first_users.setdefault(weight, path) != path:
                users[first_users[weight]] = path
    return users
