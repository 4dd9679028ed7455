"""Which of two ways does a job faster on this machine. Each pair is timed once, and the result is cached on disk."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from timeit import timeit

import torch

from refzoo.loaders.containers.portable import cache_folder

from .block_kernels import MOST_STREAMS
from .compiling import target
from .program import FEWEST_FOR_A_PANEL, Program
from .tiles import LAYOUTS, empty_tiles

Runner = Callable[[], object]
TRIALS = 5
FEWEST_TO_TIME = 2**18  # On fewer weights, PyTorch's calls alone take longer than the kernel.
TIMED_KIND = "Q8_0"  # It has the least arithmetic for each byte.
TIMED_ROWS = 2**16  # With so many, the matrix is larger than the processor's caches.
TIMED_COLUMNS = 2**10
VERSION = 2  # Raise this after a change to a kernel's speed, so that every race is run again.
_results: dict[str, bool] = {}


def fastest_streams(kind: str, batch: int, weights: int) -> int:
    """How many places of a matrix a product should read at once. Processors differ by a third."""
    if kind not in LAYOUTS or batch >= FEWEST_FOR_A_PANEL or weights < FEWEST_TO_TIME:
        return 1  # The kernel has no such choice, or the matrix stays in the processor's cache.
    return 1 if first_wins(f"1 stream or {MOST_STREAMS}", _stream_runners) else MOST_STREAMS


def _stream_runners() -> tuple[Runner, Runner]:
    tiles = [part.zero_() for part in empty_tiles(TIMED_KIND, TIMED_ROWS, TIMED_COLUMNS)]
    x = torch.ones(1, TIMED_COLUMNS, dtype=torch.float32, device="cpu")

    def runner(streams: int) -> Runner:
        program = Program()
        program.product(TIMED_KIND, (*tiles, TIMED_ROWS, TIMED_COLUMNS), x, x.new_empty(1, TIMED_ROWS), streams=streams)
        return program.run

    return runner(1), runner(MOST_STREAMS)


def first_wins(job: str, runners: Callable[[], tuple[Runner, Runner]]) -> bool:
    """`runners` is called only if this machine has never timed the job."""
    race = f"{job}, on {torch.get_num_threads()} threads"
    if race not in _results:
        _results[race] = _remembered(race, runners)
    return _results[race]


def _remembered(race: str, runners: Callable[[], tuple[Runner, Runner]]) -> bool:
    """A result is an empty file, named for the race and its winner, so none can be half written."""
    # Machines with different processors may share a home folder.
    name = hashlib.sha256(repr((VERSION, race, target(), torch.__version__)).encode()).hexdigest()[:16]
    folder = cache_folder() / "races"
    markers = {True: folder / f"{name}.first", False: folder / f"{name}.second"}
    for result, marker in markers.items():
        if os.path.exists(marker):
            return result
    result = _first_is_faster(*runners())
    with suppress(OSError):  # Where nothing can be written, each run races for itself.
        folder.mkdir(parents=True, exist_ok=True)
        markers[result].touch()
    return result


def _first_is_faster(first: Runner, second: Runner) -> bool:
    """By their best times, since compiling and other programs can only add to a time."""
    trials = [(timeit(first, number=1), timeit(second, number=1)) for _ in range(TRIALS)]
    best_of_first, best_of_second = map(min, zip(*trials, strict=True))
    return best_of_first <= best_of_second
