"""Validation during a run: the figures, the best weights so far, and when patience ends."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from statistics import fmean

import torch
from torch import Tensor, nn

from refzoo.batching import sorted_batches
from refzoo.evaluation.processes import gathered, own_share
from refzoo.ops.errors import require
from refzoo.tasks.base_task import AnyTask, Example

from .checkpoints import LogLine, Validated, validated
from .sharding import Passes


class Validation:
    """Which step is the best follows from the log, so a checkpoint needs only that step's weights."""

    def __init__(self, task: AnyTask, examples: Sequence[Example], passes: Passes) -> None:
        self.task = task
        self.passes = passes
        self.examples = examples
        self.start = Validated(step=0)
        self.best_weights: dict[str, Tensor] = {}

    @torch.no_grad()
    def measure(self, log: Sequence[LogLine]) -> None:
        """Adds the figures to the log's last line, or with no log to `start`. The module must be in its `eval` mode."""
        own = own_share(self.examples)
        parts = [[own[index] for index in part] for part in sorted_batches([example.size for example in own])]
        own_batches = []
        for part in self.passes.evened(parts):
            batch = self.task.batch(part or self.examples[:1])
            own_batches.append((self.passes.run(self.task.validate, batch), total_terms(part)))
        means, terms = zip(*chain.from_iterable(gathered(own_batches)), strict=True)
        line = log[-1] if log else self.start
        line["eval_loss"] = fmean((mean["loss"] for mean in means), terms)
        cause = f"the validation loss is not finite after step {line['step']}"
        require(math.isfinite(line["eval_loss"]), f"{cause}. Try a lower learning rate")
        if "accuracy" in means[0]:
            line["eval_accuracy"] = fmean((mean["accuracy"] for mean in means), terms)

    def keep_if_best(self, log: Sequence[LogLine], weights: Mapping[str, nn.Parameter]) -> None:
        if not log or best_line(log) is log[-1]:
            self.best_weights.clear()  # This frees the earlier copy first.
            self.best_weights |= {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}


def total_terms(examples: Sequence[Example]) -> int:
    return sum(example.loss_terms for example in examples)


def best_line(log: Sequence[LogLine]) -> Validated:
    """Of equals, the first."""
    return min(validated(log), key=lambda line: line["eval_loss"])


def is_out_of_patience(log: Sequence[LogLine], patience: int | None) -> bool:
    """Whether that many validations in a row have brought no new best."""
    if patience is None or not log or "eval_loss" not in log[-1]:
        return False
    since_best = log[best_line(log)["step"] :]
    return sum("eval_loss" in line for line in since_best) >= patience
