"""The random numbers of a run. Only the generators of the devices that it uses are touched."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch


def own_random_numbers(devices: Iterable[torch.device]) -> AbstractContextManager[None]:
    """After the block, the caller's generators go on from where they were."""
    return torch.random.fork_rng(devices=_gpu_numbers(devices))


def seed_generators(seed: int, devices: Iterable[torch.device]) -> None:
    """`torch.manual_seed` would seed every GPU, also those that the run does not restore."""
    torch.default_generator.manual_seed(seed)
    for number in _gpu_numbers(devices):
        torch.cuda.default_generators[number].manual_seed(seed)


def _gpu_numbers(devices: Iterable[torch.device]) -> list[int]:
    return sorted({device.index for device in devices if device.type == "cuda"})
