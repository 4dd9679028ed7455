"""Interleaved timing, and the lines of the report."""

import statistics
import time
from functools import cache

import numba
import numpy as np
import torch

ROUNDS = 5


def interleaved(runs, rounds=ROUNDS, warm_up=True):
    """Seconds for each of the named functions, taken in turns, so that a noisy machine slows all alike."""
    seconds = {name: [] for name in runs}
    untimed = 1 if warm_up else 0
    for _ in range(untimed + rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[untimed:] for name, times in seconds.items()}


@cache
def _memory():
    return np.ones((2**12, 4, 2**14), np.float32)  # NumPy asks for huge pages, which read fastest.


@numba.njit(parallel=True, fastmath=True)
def _total(blocks):
    total = numba.float32(0)
    for index in numba.prange(len(blocks)):
        block = blocks[index]
        part = numba.float32(0)
        for column in range(block.shape[1]):
            part += block[0, column] + block[1, column] + block[2, column] + block[3, column]
        total += part
    return total


def read_memory():
    """Reads 1 GB, four streams a thread, and allocates nothing. It takes its turn beside the decoders."""
    threads = torch.get_num_threads()
    numba.set_num_threads(threads)
    torch.set_num_threads(threads)  # Starting numba's pool gives OpenMP, which the two share, a thread for every core.
    _total(_memory())


def report(work, seconds, ours, peer, count=None, unit="tokens", nbytes=None):
    """`count` units are done in one run, which reads `nbytes`. The ratio is the peer's median time over ours."""
    typical = {name: statistics.median(times) for name, times in seconds.items()}

    def figure(name):
        return f"{name} {count / typical[name]:.1f} {unit}/s" if count else f"{name} {typical[name]:.3g} s"

    ratios = [theirs / own for own, theirs in zip(seconds[ours], seconds[peer], strict=True)]
    share = ""
    if nbytes:
        bandwidth = _memory().nbytes / typical["memory"]
        share = f"{nbytes / typical[ours] / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"
    spread = f"{typical[peer] / typical[ours]:.2f} ({min(ratios):.2f}–{max(ratios):.2f})"
    print(f"| {work} | {figure(ours)} | {figure(peer)} | {spread} | {share} |", flush=True)
