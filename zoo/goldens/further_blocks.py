"""The one mistake that no module can make: a port that runs more blocks than the model has."""

from collections.abc import Mapping

from torch import Tensor

from .measures import Line
from .replay import Replay
from .runs import split_key


def further_block_cause(replay: Replay, failure: Line, port_tensors: Mapping[str, Tensor]) -> str | None:
    """Whether the failing tensor is right if it goes on from the port's output of a block after our last."""
    if not replay.run.blocks:
        return None
    prefix, _ = split_key(failure["name"])
    last_block = prefix + list(replay.run.blocks)[-1]
    stack, _, number = last_block.rpartition(".")
    further = port_tensors.get(f"{stack}.{int(number) + 1}") if number.isdigit() else None
    if further is None or not further.is_floating_point() or failure["name"] == last_block:
        return None
    lines = Replay(replay.run, {**replay.tensors, last_block: further}, replay.arithmetic).judge()
    if not any(line["passed"] and line["name"] == failure["name"] for line in lines):
        return None
    return "This matches one block too many, as when a multi-token prediction (MTP) block is counted as a layer."
