"""Refuses a load that cannot fit, before it starts."""

import math
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import bitmath  # type: ignore[import-untyped]
import psutil
import torch

from refzoo.ops.errors import RefzooError, require

CGROUP = Path("/sys/fs/cgroup")  # In a container, this is the container's own control group.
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
    swap = 0
    with suppress(RuntimeError, OSError):  # On Windows this raises where the performance counters are turned off.
        swap = psutil.swap_memory().free
    free: int = psutil.virtual_memory().available + swap
    with suppress(OSError, ValueError):  # There is no control group, or its limit is "max".
        free = min(free, _cgroup_room() + swap)
    return free


def _cgroup_room() -> int:
    """The kernel drops cached files before it refuses memory, so they do not count as used."""
    used = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
    return max(0, int((CGROUP / "memory.max").read_text()) - int(used.get("anon", 0)))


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
