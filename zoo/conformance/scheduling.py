"""Runs a port's jobs, several at a time, and hands over their outcomes in a fixed order."""

import time
from collections import defaultdict, deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

from .ports import Job, Outcome, Port
from .processes import Processes

AHEAD = 2  # Outputs wait on the disk to be judged, so only so many groups for each worker are begun.


class Finished(NamedTuple):
    job: Job
    outcome: Outcome
    seconds: float


def run_jobs(port: Port, jobs: Sequence[Job], workers: int) -> Generator[Finished, None, None]:
    """Closing the iterator ends the processes that are still running."""
    groups = defaultdict(list)
    for job in jobs:
        groups[job.model if port.stays_loaded else job.output].append(job)
    processes = Processes()
    if workers == 1:  # A function then runs in its caller's thread, where a debugger and Ctrl-C reach it.
        for group in groups.values():
            yield from _run_group(port, group, processes)
        return
    with ThreadPoolExecutor(workers) as pool, closing(processes):
        begun: deque[Future[list[Finished]]] = deque()
        try:
            for group in groups.values():
                begun.append(pool.submit(_run_group, port, group, processes))
                if len(begun) > AHEAD * workers:
                    yield from begun.popleft().result()
            while begun:
                yield from begun.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _run_group(port: Port, jobs: Sequence[Job], processes: Processes) -> list[Finished]:
    for job in jobs:
        job.output.mkdir()
    finished = []
    started = time.monotonic()
    for job, outcome in zip(jobs, port.run(jobs, processes), strict=True):
        now = time.monotonic()
        finished.append(Finished(job, outcome, now - started))
        started = now
    return finished
