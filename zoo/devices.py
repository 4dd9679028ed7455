"""Spreading a model over devices: from `gpu_layers`, a map of module paths or "auto" to a device for each part."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import TypeGuard

import torch
from torch import nn

from refzoo.loaders.device_map import CPU, DeviceMap
from refzoo.loaders.memory import free_memory
from refzoo.models.parts import blocks_of, movable_parts
from refzoo.ops.devices import device_of
from refzoo.ops.errors import RefzooError, blame, require
from refzoo.ops.experts import ExpertList

from .hooks import select

FILLED_SHARE = 0.8  # "auto" leaves the rest of a GPU's free memory for the cache and the activations.

Device = torch.device | str
Devices = Device | Mapping[str, Device | int]  # one device, a map of module paths, or "auto"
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
        """All that a part may come to lie on."""
        has_rest = self.is_auto or self.gpu_layers is not None
        return [*self.by_pattern.values(), *self.gpus, *([CPU] if has_rest else [])]

    def device_map(self, module: nn.Module, sizes: Sizes) -> DeviceMap:
        """`module` is still on the meta device."""
        if self.is_auto:
            return _filling(module, self.gpus, sizes)
        base = DeviceMap() if self.gpu_layers is None else _last_layers(module, self.gpu_layers, self.gpus)
        with blame("device"):
            return _by_patterns(module, self.by_pattern, base)


def is_auto(device: Devices) -> bool:
    return isinstance(device, str) and device.lower() == "auto"


def is_one_device(device: Devices) -> TypeGuard[Device]:
    is_written_map = isinstance(device, str) and bool({"=", ","} & set(device))
    return not (isinstance(device, Mapping) or is_written_map or is_auto(device))


def entries_of(device: Devices) -> Mapping[str, Device | int]:
    """A map, which may be written as "cuda,*.experts=cpu"."""
    if isinstance(device, Mapping):
        require(device and all(isinstance(path, str) for path in device), "a map of devices has module paths as keys")
        return device
    entries: dict[str, str | int] = {}
    for entry in filter(str.strip, str(device).split(",")):
        path, _, name = (text.strip() for text in entry.rpartition("="))
        require(path not in entries, f"{device!r} gives {path or 'the whole model'} two devices; write PATH=DEVICE")
        entries[path] = int(name) if name.isdecimal() else name
    require(entries, f"the device must be cpu, cuda, cuda:N, auto or a map, not {device!r}")
    return entries


def _last_layers(module: nn.Module, count: int, gpus: Sequence[torch.device]) -> DeviceMap:
    """As in llama.cpp, there is a slot for each block and then one for the output, and the last `count` go to GPUs."""
    blocks = blocks_of(module)
    slots = len(blocks) + 1
    on_gpus = slots if count < 0 else min(count, slots)
    by_slot = [CPU] * (slots - on_gpus) + _shared_out(on_gpus, gpus)
    devices = DeviceMap.all_on(CPU)
    slot = 0
    for path, part in _whole_parts(module).items():
        # A table's rows are only looked up, which a GPU would not speed up.
        devices[path] = CPU if isinstance(part, nn.Embedding) else by_slot[slot]
        if path in blocks:
            slot += 1
    for path, user in _last_users(module).items():
        devices[path] = devices[user]
    return devices


def _shared_out(slots: int, gpus: Sequence[torch.device]) -> list[torch.device]:
    """Each GPU gets a run of the slots, in proportion to its free memory."""
    bounds = list(accumulate(max(1, free_memory(gpu)) for gpu in gpus))
    return [
        next(gpu for gpu, bound in zip(gpus, bounds, strict=True) if bound * slots > slot * bounds[-1])
        for slot in range(slots)
    ]


def _filling(module: nn.Module, gpus: Sequence[torch.device], sizes: Sizes) -> DeviceMap:
    """Fills the GPUs in turn, from the first part on. No layer is split, and the rest goes to the CPU."""
    if not gpus:
        return DeviceMap.all_on(CPU)
    parts = _whole_parts(module)
    needed = dict.fromkeys(parts, 0)
    for name, size in sizes(DeviceMap.all_on(gpus[0])).items():
        needed[next(path for path in parts if name.startswith(f"{path}."))] += size
    rooms = {gpu: FILLED_SHARE * free_memory(gpu) for gpu in gpus}
    devices = DeviceMap.all_on(CPU)
    for path, size in needed.items():
        while rooms and size > next(iter(rooms.values())):
            del rooms[next(iter(rooms))]
        devices[path] = next(iter(rooms), CPU)
        if rooms:
            rooms[devices[path]] -= size
    for path, user in _last_users(module).items():  # A tied weight was counted where it is first used.
        devices[user] = devices[path]
    return devices


def _by_patterns(module: nn.Module, by_pattern: Mapping[str, torch.device], base: DeviceMap) -> DeviceMap:
    """What the patterns do not cover stays as in `base`. A plain path wins over a pattern that also matches it."""
    if by_pattern.keys() <= {""}:
        return DeviceMap(by_pattern or base)
    paths = [path for path, _ in module.named_modules() if path]
    stated = DeviceMap()
    for pattern in sorted(by_pattern, key=lambda pattern: not {"*", "?"} & set(pattern)):
        numbered = torch.empty(0, device=by_pattern[pattern]).device  # "cuda" and "cuda:0" must count as one.
        stated |= dict.fromkeys(select(paths, pattern) if pattern else [""], numbered)

    devices = DeviceMap()
    for path in movable_parts(module):
        device = stated.find(path) or base.find(path)
        if device is None:
            raise RefzooError(f'nothing is said of {path}; name it too, or give the path "" a device for the rest')
        devices[path] = device
    for path, device in stated.items():
        advice = "a layer lies on one device, and only its mlp.experts can lie on another"
        require(devices.find(path) in (None, device), f"{path} cannot be on {device} by itself: {advice}")
    for path, user in _last_users(module).items():
        if stated.find(path) not in (None, devices[user]):
            cause = f"{path} and {user} share one weight"
            warnings.warn(f"{cause}, so both go to {devices[user]}, and not one to {devices[path]}", stacklevel=2)
        devices[path] = devices[user]
    return devices


def _whole_parts(module: nn.Module) -> dict[str, nn.Module]:
    return {path: part for path, part in movable_parts(module).items() if not isinstance(part, ExpertList)}


def _last_users(module: nn.Module) -> dict[str, str]:
    """For each part whose weight a later one shares, the path of that one. They must lie together to stay tied."""
    first_users: dict[nn.Parameter, str] = {}
    users = {}
    for path, part in _whole_parts(module).items():
        for weight in part.parameters(recurse=False):
            if first_users.setdefault(weight, path) != path:
                users[first_users[weight]] = path
    return users


def devices_of(module: nn.Module) -> dict[str, torch.device]:
    """Where each part lies now."""
    return {path: device for path, part in movable_parts(module).items() if (device := device_of(part))}


def described(devices: Mapping[str, torch.device]) -> str:
    """The one device, or each with its parts, as in "model.layers.0–18 on cpu; model.layers.19–27 on cuda:0"."""
    used = list(dict.fromkeys(devices.values()))
    if len(used) == 1:
        return str(used[0])
    parts = {device: [path for path in devices if devices[path] == device] for device in used}
    return "; ".join(f"{', '.join(_as_ranges(paths))} on {device}" for device, paths in parts.items())


def _as_ranges(paths: Sequence[str]) -> list[str]:
    """Paths that differ only in a run of numbers become one."""
    numbers: dict[str, list[int]] = {}
    for path in paths:
        number = next((word for word in path.split(".") if word.isdecimal()), None)
        template = path if number is None else path.replace(f".{number}", ".{}", 1)
        numbers.setdefault(template, []).extend([] if number is None else [int(number)])
    texts = []
    for template, found in numbers.items():
        runs = [[number for _, number in run] for _, run in groupby(enumerate(found), lambda pair: pair[1] - pair[0])]
        spans = [f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
        texts += [template.format(span) for span in spans] or [template]
    return texts
