"""Whether this machine reads weights faster in one place or in several at once. Processors differ by a third."""

from collections.abc import Callable

import torch

from ..matrices import FEWEST_TO_TIME
from .block_kernels import MOST_STREAMS
from .program import Program
from .races import first_wins
from .tiles import empty_tiles

TIMED_KIND = "Q8_0"  # It has the least arithmetic for each byte.
TIMED_ROWS = 2**16  # With so many, the matrix is larger than the processor's caches.
TIMED_COLUMNS = 2**10


def fastest_streams(weights: int) -> int:
    """For a matrix of so many weights. A small one stays in the cache, where it makes no difference."""
    return 1 if weights < FEWEST_TO_TIME or first_wins(f"1 stream or {MOST_STREAMS}", _runners) else MOST_STREAMS


def _runners() -> tuple[Callable[[], None], Callable[[], None]]:
    tiles = [part.zero_() for part in empty_tiles(TIMED_KIND, TIMED_ROWS, TIMED_COLUMNS)]
    x = torch.ones(1, TIMED_COLUMNS, dtype=torch.float32, device="cpu")

    def runner(streams: int) -> Callable[[], None]:
        program = Program()
        program.product(TIMED_KIND, (*tiles, TIMED_ROWS, TIMED_COLUMNS), x, x.new_empty(1, TIMED_ROWS), streams=streams)
        return program.run

    return runner(1), runner(MOST_STREAMS)
