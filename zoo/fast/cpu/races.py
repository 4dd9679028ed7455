"""Which of two ways does a job faster on this machine. Each race is run once, and its winner is kept."""

import hashlib
import os
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from .compiling import target
from .program import kernel_threads

Runner = Callable[[], object]
TRIALS = 5
VERSION = 2  # Raise this after a change to a kernel's speed, so that every race is run again.
_results: dict[str, bool] = {}


def results_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("REFZOO_CACHE_DIR") or Path(caches, "refzoo"), "races")


def kernel_wins(job: str, runners: Callable[[], tuple[Runner, Runner]]) -> bool:
    """`runners` gives the kernel's and PyTorch's."""
    if kernel_threads() < torch.get_num_threads():
        _warn_of_one_thread()
    return first_wins(job, runners)


def first_wins(job: str, runners: Callable[[], tuple[Runner, Runner]]) -> bool:
    """`runners` is called only if this machine has never timed the job."""
    race = f"{job}, on {kernel_threads()} and {torch.get_num_threads()} threads"
    if race not in _results:
        _results[race] = _remembered(race, runners)
    return _results[race]


def _remembered(race: str, runners: Callable[[], tuple[Runner, Runner]]) -> bool:
    """A result is an empty file, named for the race and its winner, so none can be half written."""
    # Machines with different processors may share a home folder.
    name = hashlib.sha256(repr((VERSION, race, target(), torch.__version__)).encode()).hexdigest()[:16]
    markers = {True: results_folder() / f"{name}.first", False: results_folder() / f"{name}.second"}
    for result, marker in markers.items():
        if os.path.exists(marker):
            return result
    result = _first_is_faster(*runners())
    with suppress(OSError):  # Where nothing can be written, each run races for itself.
        results_folder().mkdir(parents=True, exist_ok=True)
        markers[result].touch()
    return result


def _first_is_faster(first: Runner, second: Runner) -> bool:
    """By their best times, since compiling and other programs can only add to a time."""
    trials = [(_seconds(first), _seconds(second)) for _ in range(TRIALS)]
    best_of_first, best_of_second = map(min, zip(*trials, strict=True))
    return best_of_first <= best_of_second


def _seconds(runner: Runner) -> float:
    started = time.perf_counter()
    runner()
    return time.perf_counter() - started


@cache
def _warn_of_one_thread() -> None:
    cause = "PyTorch's OpenMP cannot be reached, so the kernels have one thread"
    warnings.warn(f"{cause}; PyTorch's products are used where they prove faster", stacklevel=2)
