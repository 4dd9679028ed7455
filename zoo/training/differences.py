"""How far two models' answers are apart. An answer is a question's likeliest option, or a scored place's token."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from refzoo.ops.errors import require

from .base_task import AnyTask, Example
from .figures import Crossing, Differences
from .losses import IGNORED
from .text_task import TextTask
from .token_task import TokenExample

ROWS_AT_ONCE = 64  # of probabilities, in float64


class Comparison:
    """Sums over examples. Each model's probabilities for one are [answers, choices]."""

    def __init__(self, job: AnyTask, threshold: float | None = None) -> None:
        self.job = job
        self.threshold = threshold
        self.found = Differences(answers=0, largest_probability_change=0.0, changed_answers=0, changes=[])
        self.crossings: list[Crossing] = []
        self.kl = 0.0
        self.extra_loss = 0.0  # the second's less the first's, where the rows are texts

    def add(self, example: Example, first: Tensor, second: Tensor) -> None:
        require(first.shape == second.shape, "the two models have different vocabularies")
        self._add_changes(example, first, second)
        if self.threshold is not None:
            self._add_crossings(example, first, second, self.threshold)
        least = torch.finfo(second.dtype).tiny
        for p, q in zip(first.split(ROWS_AT_ONCE), second.split(ROWS_AT_ONCE), strict=True):
            self.kl += float(torch.xlogy(p.double(), p.double() / q.double().clamp(min=least)).sum())
        if isinstance(example, TokenExample):
            labels = torch.tensor([label for label in example.labels[1:] if label != IGNORED])[:, None]
            before, after = (one.gather(1, labels).double().clamp(min=least).log().sum() for one in (first, second))
            self.extra_loss += float(before - after)

    def _add_changes(self, example: Example, first: Tensor, second: Tensor) -> None:
        found = self.found
        found["answers"] += len(first)
        largest = float((first - second).abs().max())
        found["largest_probability_change"] = max(found["largest_probability_change"], largest)
        answers = zip(first.argmax(-1).tolist(), second.argmax(-1).tolist(), strict=True)
        for index, (before, after) in enumerate(answers):
            if before != after:
                was, now = (self.job.answer_name(example, choice) for choice in (before, after))
                found["changes"].append({"place": self.job.answer_place(example, index), "before": was, "after": now})
                found["changed_answers"] += 1

    def _add_crossings(self, example: Example, first: Tensor, second: Tensor, threshold: float) -> None:
        for index, choice in ((first >= threshold) != (second >= threshold)).nonzero().tolist():
            if not self.job.is_plain_no(example, choice):
                crossing = Crossing(
                    place=self.job.answer_place(example, index),
                    answer=self.job.answer_name(example, choice),
                    before=float(first[index, choice]),
                    after=float(second[index, choice]),
                )
                self.crossings.append(crossing)

    def figures(self) -> dict[str, object]:
        answers = self.found["answers"]
        figures: dict[str, object] = dict(self.found)
        figures["top1_agreement"] = 1 - self.found["changed_answers"] / answers
        figures["kl"] = max(self.kl / answers, 0.0)
        if isinstance(self.job, TextTask):
            figures["perplexity_ratio"] = math.exp(self.extra_loss / answers)
        if self.threshold is not None:
            figures |= {"threshold": self.threshold, "crossed": len(self.crossings), "crossings": self.crossings}
        return figures


def differences(job: AnyTask, examples: Sequence[Example], pairs: Iterable[tuple[Tensor, Tensor]]) -> Differences:
    comparison = Comparison(job)
    for example, pair in zip(examples, pairs, strict=True):
        comparison.add(example, *pair)
    return comparison.found
