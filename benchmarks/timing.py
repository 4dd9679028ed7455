"""Interleaved timing, and the lines of the report."""

import statistics
import time
from functools import cache

import torch

ROUNDS = 5


def interleaved(runs, rounds=ROUNDS, warm_up=True):
    """Seconds for each of the named functions, taken in turns, so that a noisy machine slows all alike."""
    seconds = {name: [] for name in runs}
    for _ in range(rounds + warm_up):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[warm_up:] for name, times in seconds.items()}


@cache
def bandwidth():
    """Bytes a second: the best of reading 2 GB in one stream a thread, and in eight."""
    values = torch.ones(2**29)
    reads = {"one": values.sum, "eight": lambda: values.view(-1, 8, 2**14).sum(1)}
    return values.nbytes / min(map(min, interleaved(reads).values()))


def report(work, seconds, ours, peer, count=None, unit="tokens", nbytes=None):
    """`count` units are done in one run, which reads `nbytes` of weights. The ratio is the peer's time over ours."""

    def figure(name):
        typical = statistics.median(seconds[name])
        return f"{name} {count / typical:.1f} {unit}/s" if count else f"{name} {typical:.3g} s"

    ratios = [theirs / own for own, theirs in zip(seconds[ours], seconds[peer], strict=True)]
    share = f"{nbytes / statistics.median(seconds[ours]) / bandwidth():.0%}" if nbytes else ""
    spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})"
    print(f"| {work} | {figure(ours)} | {figure(peer)} | {spread} | {share} |", flush=True)
