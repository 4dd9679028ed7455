"""Refuses a load that cannot fit, before it starts."""

import math
import os
import sys
from collections.abc import Mapping

import bitmath  # type: ignore[import-untyped]
import psutil
import torch

from refzoo.ops.errors import RefzooError, require

from .cgroups import Room, cgroup_rooms

OVERRIDE = "REFZOO_FREE_MEMORY"
OVERRIDE_ADVICE = f"to override this check, set {OVERRIDE} to a size such as 64GB, or to unlimited"


def human_size(nbytes: float) -> str:
    if nbytes < 1000:
        return f"{nbytes:.0f} B"
    return bitmath.Byte(nbytes).best_prefix(bitmath.SI).format("{value:,.1f} {unit}")


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still take, or as many as the user says in REFZOO_FREE_MEMORY."""
    stated = os.environ.get(OVERRIDE, "").strip()
    if stated:
        return _parse_override(stated)
    if device.type == "cuda":
        unclaimed, _ = torch.cuda.mem_get_info(device)
        return unclaimed + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    rooms = [Room(ram=psutil.virtual_memory().available, swap=psutil.swap_memory().free)]
    if sys.platform == "linux":
        rooms += _rlimit_rooms() + cgroup_rooms()
    ram = max(0, min(room.ram for room in rooms))
    swap = max(0, min(room.swap for room in rooms))
    together = max(0, min(room.together for room in rooms))
    return int(min(ram + swap, together))


def _parse_override(text: str) -> int:
    if text.lower() == "unlimited":
        return sys.maxsize
    refusal = f"{OVERRIDE} is {text!r}; give a size such as 64GB, or unlimited"
    try:
        nbytes = bitmath.parse_string(text, system=bitmath.SI, strict=False).bytes
    except (ValueError, OverflowError):
        raise RefzooError(refusal) from None
    require(0 <= nbytes < math.inf, refusal)
    return round(nbytes)


def _rlimit_rooms() -> list[Room]:
    """What `ulimit -v` and `ulimit -d` leave. They count a page whether it is in RAM or in swap."""
    process = psutil.Process()
    used = process.memory_info()
    rooms = []
    for resource, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
        limit, _ = process.rlimit(resource)
        if limit != psutil.RLIM_INFINITY:
            rooms.append(Room(together=limit - taken))
    return rooms


def require_memory(needed: int, device: torch.device, options: Mapping[str, int]) -> None:
    """`options` are other ways to load the weights, with the bytes that each needs on this device."""
    free = free_memory(device)
    if needed > free:
        smaller = [f"{option} ({human_size(size)})" for option, size in options.items() if size < needed]
        if device.type != "cpu":
            smaller.append('device "auto" or fewer gpu_layers, which leave some layers on the CPU')
        raise RefzooError(
            f"the weights need {human_size(needed)} of memory, and {human_size(free)} are free on {device}; "
            f"try {' or '.join([*smaller, 'a smaller model'])}; {OVERRIDE_ADVICE}"
        )
