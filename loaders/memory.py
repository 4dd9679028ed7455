"""Refuses a load that cannot fit, before it starts."""

import sys
from collections.abc import Mapping
from pathlib import Path

import psutil
import torch

from refzoo.ops.errors import RefzooError


def human_size(nbytes: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:,.1f} {unit}"
    return f"{nbytes:.0f} B"


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    bounds = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for resource, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            limit = process.rlimit(resource)[0]
            bounds += [limit - taken] if limit != psutil.RLIM_INFINITY else []
        container = Path("/sys/fs/cgroup/memory.max")
        if container.is_file() and (cap := container.read_text().strip()).isdigit():
            bounds.append(int(cap) - (used.rss - used.shared))
    return max(0, min(bounds))


def require_memory(needed: int, device: torch.device, options: Mapping[str, int]) -> None:
    """`options` are other ways to load the weights, with the bytes that each needs."""
    free = free_memory(device)
    if needed > free:
        smaller = [f"{option} ({human_size(size)})" for option, size in options.items() if size < needed]
        raise RefzooError(
            f"the weights need {human_size(needed)} of memory, and {human_size(free)} are free on {device}; "
            f"try {' or '.join([*smaller, 'a smaller model'])}"
        )
