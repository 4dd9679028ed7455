"""Validation during a run: the figures, the best weights so far, and when patience ends."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from refzoo.ops.errors import require

from ..batching import TOKENS_IN_A_BATCH, groups
from .base_task import AnyTask, Example
from .logs import LogLine
from .processes import gathered, own_share


class Validation:
    """Which step is the best follows from the log, so a checkpoint needs only that step's weights."""

    def __init__(self, task: AnyTask, examples: Sequence[Example]) -> None:
        self.task = task
        self.examples = sorted(examples, key=lambda example: example.size)
        self.best_weights: dict[str, Tensor] = {}

    @torch.no_grad()
    def record(self, log: Sequence[LogLine], weights: Mapping[str, nn.Parameter]) -> None:
        """Adds the figures to the log's last line. The module must be in its `eval` mode."""
        sums: dict[str, float] = defaultdict(float)
        for share in gathered(self._sums(own_share(self.examples))):
            for name, value in share.items():
                sums[name] += value
        terms = sum(example.weight for example in self.examples)
        line = log[-1]
        cause = f"the validation loss is not finite after step {line['step']}"
        require(math.isfinite(sums["loss"]), f"{cause}. Try a lower learning rate")
        line["eval_loss"] = sums["loss"] / terms
        if "accuracy" in sums:
            line["eval_accuracy"] = sums["accuracy"] / terms
        if best_line(log) is line:
            self.best_weights.clear()  # This frees the earlier copy first.
            self.best_weights |= {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}

    def _sums(self, examples: Sequence[Example]) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        for part in groups(examples, lambda part: len(part) * part[-1].size <= TOKENS_IN_A_BATCH):
            for name, mean in self.task.validate(self.task.batch(part)).items():
                sums[name] += mean * sum(example.weight for example in part)
        return sums


def validated(log: Sequence[LogLine]) -> list[LogLine]:
    return [line for line in log if "eval_loss" in line]


def best_line(log: Sequence[LogLine]) -> LogLine:
    """Of equals, the first."""
    return min(validated(log), key=lambda line: line["eval_loss"])


def is_out_of_patience(log: Sequence[LogLine], patience: int | None) -> bool:
    """Whether that many validations in a row have brought no new best."""
    if patience is None or not log or "eval_loss" not in log[-1]:
        return False
    return len(validated(log[best_line(log)["step"] :])) >= patience
