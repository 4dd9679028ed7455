"""Measures whether a comparison that passed could have failed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from refzoo.goldens.candidates.shapes import overlap_error
from refzoo.goldens.record.keys import is_choices, split_key
from refzoo.goldens.record.measures import error_of
from refzoo.goldens.record.runs import Run

from .replay import Replay

GAIN = 1.1
SHARP = 1e-6  # Limits under this hold every tensor to a thousandth of its size, which needs no trial.


def blind_spot(replay: Replay) -> str | None:
    """A gross mistake that the limits of a judged replay would let through, if there is one."""
    limits = {key: limit for key, limit in replay.limits.items() if not is_choices(key)}
    if max(limits.values()) <= SHARP:
        return None
    for key, limit in limits.items():
        exact = replay.exact[key]
        if split_key(key)[1] == replay.run.logits_path and error_of(key, torch.zeros_like(exact), exact) <= limit:
            return f"zeros would pass as {key}"
    trial = Replay(replay.run, replay.tensors, replay.arithmetic)
    with _larger_matrices(replay.run):
        trial.record_exactly()
    for key, limit in limits.items():
        exact = trial.exact[key]
        if overlap_error(key, trial.given(key, exact), exact) > limit:
            return None
    return f"the port would pass even if the blocks' matrices were {GAIN - 1:.0%} larger"


@contextmanager
def _larger_matrices(run: Run) -> Iterator[None]:
    with ExitStack() as stack:
        for block in run.blocks.values():
            for weight in block.parameters():
                if weight.ndim > 1:
                    stack.callback(setattr, weight, "data", weight.data)
                    weight.data = weight.data * GAIN
        yield
