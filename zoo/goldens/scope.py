"""What a pass does not prove: the parts that were not compared, and limits too wide to show a mistake."""

import math
import re
from collections.abc import Collection, Sequence

from .inputs import STEPS
from .measures import Line
from .runs import split_key
from .stored_golden import Golden

WEAK = 0.1  # as a share of a tensor's size that its limit allows it to be off by
WEAK_WITHOUT_BLOCKS = 0.03  # One layer's mistake is a small part of what all the layers give.
ANY_BLOCK = re.compile(r"(.*layers\.)\d+")


def gaps_in(
    golden: Golden, compared: Collection[str], is_replay: bool, extent: str, guessed_padding: bool
) -> list[str]:
    """Phrases for the first line of a report."""
    order = golden.about.order
    logits_path = golden.about.run_class.logits_path
    results = {logits_path, split_key(order[-1])[1]}
    gaps = []
    if not any(split_key(key)[1] in results for key in compared):
        gaps.append(f"without {logits_path if logits_path in order else order[-1]}")
    steps = {STEPS.number(key) for key in order} - {None}
    seen = {STEPS.number(key) for key in compared} - {None}
    if len(seen) < len(steps) and not extent:
        gaps.append(f"with {len(seen)} of the {len(steps)} cached steps" if seen else "without the cached steps")
    if guessed_padding:
        gaps.append("with further rows taken for padding")
    if extent:
        gaps.append(f"only up to {extent}")
    if not is_replay:
        gaps.append("end to end, with no replay")
    return gaps


def weakness_of(lines: Sequence[Line], golden: Golden, is_reply: bool) -> str | None:
    """How wide the widest limit is, and what to save, if that limit could hide a real mistake."""
    if not lines:
        return None
    widest = max(lines, key=lambda line: line["limit"])
    share = math.sqrt(widest["limit"])
    has_blocks = any(ANY_BLOCK.fullmatch(line["name"]) for line in lines)
    if is_reply and all(line["shape"] == [1] for line in lines):
        return "a few tokens agree with most mistakes; ask for log-probabilities, or save tensors"
    if share <= (WEAK if has_blocks else WEAK_WITHOUT_BLOCKS):
        return None
    blocks = (found[1] for key in golden.about.order if (found := ANY_BLOCK.fullmatch(key)))
    advice = f"save {next(blocks, 'model.layers.')}* too"
    if is_reply:
        advice = "tensors would show more"
    elif has_blocks:
        advice = "save the tensors inside the blocks too, or run the port in float32"
    return f"{widest['name']} may be off by {share:.0%}; {advice}"
