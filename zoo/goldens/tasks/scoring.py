"""What the goldens of a classifier and of a reranker share: a few logits, and their probabilities."""

from collections.abc import Collection
from typing import ClassVar

import torch
from torch import Tensor

from refzoo.models import Classifier, Reranker

from ..measures import error_of, unit_roundoff
from ..readouts import FromLogits
from .pooled import PooledRun

SCORE = "score"
SCORE_NODE = "cls.output.weight"


class ScoringRun(PooledRun):
    logits_path = SCORE
    result_path: ClassVar[str]
    module: Classifier | Reranker
    from_logits: FromLogits | None = None  # None where the logits are the result

    def add_result(self, from_logits: FromLogits) -> None:
        self.from_logits = from_logits
        self.root[self.result_path] = from_logits

    def read_out(self, output: Tensor) -> None:
        if self.from_logits is not None:
            self.from_logits(output)

    def expected_noise(
        self, exact_pooled: Tensor | None, dtype: torch.dtype, given: Collection[str]
    ) -> dict[str, float]:
        """The error of one or two numbers is often tiny by chance. That of the wide vector before them is not."""
        assert exact_pooled is not None
        assert self.pooled is not None
        pooled = exact_pooled.double()
        weight = self.module.score.weight.detach().cpu().double()
        logits = weight @ pooled
        rounding = unit_roundoff(dtype) ** 2 / 3
        channel_variance = (self.pooled.double() - pooled).square().mean() + rounding * pooled.square().mean()
        own_variances = rounding * logits.square()
        variances = weight.square().sum(1) * channel_variance + own_variances
        noise = {SCORE: error_of(SCORE, logits + variances.sqrt(), logits)}
        if self.from_logits is not None:
            shifts = (own_variances if SCORE in given else variances).sqrt().diag()  # Each row moves one logit.
            (exact,) = self.from_logits.forward(logits[None])
            moved = self.from_logits.forward(logits + shifts)
            noise[self.result_path] = sum(error_of(self.result_path, row, exact) for row in moved)
        return {key: error for key, error in noise.items() if error < torch.inf}
