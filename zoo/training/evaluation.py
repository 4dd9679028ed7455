"""How good a model is on labelled rows, and how far two files of one model are apart."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Unpack

import torch
from torch import Tensor

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.progress import progress
from refzoo.ops.errors import require

from ..loading import LoadOptions, SharedLoadOptions, as_model
from ..model import AnyModel
from .base_task import AnyTask, Example
from .data_files import Data
from .decision_rows import GivenQuestion
from .figures import Differences, Figures
from .losses import IGNORED
from .tasks import training_task
from .text_task import TextTask
from .token_task import TokenExample

ROWS_AT_ONCE = 64  # of probabilities, in float64


def evaluate(
    model: AnyModel | Source, data: Data, question: GivenQuestion | None = None, **load_options: Unpack[LoadOptions]
) -> Figures:
    """`accuracy` and more for decisions and classifiers, `wer` and `cer` for speech, `perplexity` for text."""
    job = training_task(as_model(model, **load_options), question=question)
    examples = job.read(data, "evaluate")
    seen = job.trained_on(examples)
    if seen:
        warnings.warn(f"the model was trained on {len(seen)} of these {len(examples)} {job.unit}", stacklevel=2)
    return Figures(task=job.model.task, **job.asked(), **job.measure(examples))


def drift(
    model: AnyModel | Source,
    other: AnyModel | Source,
    data: Data,
    question: GivenQuestion | None = None,
    *,
    revision: str | None = None,
    other_revision: str | None = None,
    base: Source | None = None,
    other_base: Source | None = None,
    **load_options: Unpack[SharedLoadOptions],
) -> Figures:
    """How far `other` is from `model`: KL, top-1 agreement, for text the perplexity ratio, and the changed answers.

    `revision` is that of `model` alone, and `other_revision` that of `other`: they may be two commits of one hub id.
    So it is with `base` and `other_base`, for adapters.
    """
    first = training_task(as_model(model, revision=revision, base=base, **load_options), question=question)
    second = training_task(as_model(other, revision=other_revision, base=other_base, **load_options), question=question)
    require(first.model.task == second.model.task, "the two models are of different kinds")
    require(first.labels == second.labels, "the two models have different labels, so they are not files of one model")
    examples = first.read(data, "run")
    other_examples = second.read(data, "run")
    same_tokens = [example.identity for example in examples] == [example.identity for example in other_examples]
    require(same_tokens, "the two models tokenize these rows differently, so they are not files of one model")
    divergence = _Divergence(first)

    def watched(examples: Iterable[Example]) -> Iterator[tuple[Tensor, Tensor]]:
        for example in examples:
            pair = first.probabilities(example), second.probabilities(example)
            require(pair[0].shape == pair[1].shape, "the two models have different vocabularies")
            divergence.add(example, *pair)
            yield pair

    found = _differences(first, examples, watched(progress("Comparing", "rows", examples)))
    agreement = 1 - found["changed_answers"] / found["answers"]
    return Figures(found, top1_agreement=agreement, **divergence.figures())


class _Divergence:
    """Sums over the answers of two models."""

    def __init__(self, job: AnyTask) -> None:
        self.job = job
        self.answers = 0
        self.kl = 0.0
        self.extra_loss: float | None = None  # the second's less the first's, where the rows are texts

    def add(self, example: Example, first: Tensor, second: Tensor) -> None:
        self.answers += len(first)
        least = torch.finfo(second.dtype).tiny
        for p, q in zip(first.split(ROWS_AT_ONCE), second.split(ROWS_AT_ONCE), strict=True):
            self.kl += float(torch.xlogy(p.double(), p.double() / q.double().clamp(min=least)).sum())
        if isinstance(self.job, TextTask) and isinstance(example, TokenExample):
            labels = torch.tensor([label for label in example.labels[1:] if label != IGNORED])[:, None]
            before, after = (one.gather(1, labels).double().clamp(min=least).log().sum() for one in (first, second))
            self.extra_loss = (self.extra_loss or 0.0) + float(before - after)

    def figures(self) -> dict[str, float]:
        figures = {"kl": max(self.kl / self.answers, 0.0)}
        if self.extra_loss is not None:
            figures["perplexity_ratio"] = math.exp(self.extra_loss / self.answers)
        return figures


def differences(
    job: AnyTask, examples: Sequence[Example], firsts: Iterable[Tensor], seconds: Iterable[Tensor]
) -> Differences:
    """An answer is a question's likeliest option, or the likeliest token at a scored place."""
    return _differences(job, examples, zip(firsts, seconds, strict=True))


def _differences(job: AnyTask, examples: Sequence[Example], pairs: Iterable[tuple[Tensor, Tensor]]) -> Differences:
    largest = 0.0
    changes = []
    for example, (first, second) in zip(examples, pairs, strict=True):
        largest = max(largest, float((first - second).abs().max()))
        answers = zip(first.argmax(-1).tolist(), second.argmax(-1).tolist(), strict=True)
        for index, (before, after) in enumerate(answers):
            if before != after:
                changes.append(job.change(example, index, before, after))
    return {
        "answers": sum(example.weight for example in examples),
        "largest_probability_change": largest,
        "changed_answers": len(changes),
        "changes": changes,
    }
