"""The figures that `evaluate` reports. docs/fine-tuning.md states each formula."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple, TypedDict

from torch import Tensor

from refzoo.ops.errors import require

BINS = 10


class Judged(NamedTuple):
    keys: list[str]
    target: Tensor
    log_p: Tensor
    reordered_log_p: Tensor | None = None  # with the options in reverse order in the prompt, and put back here

    @property
    def answer(self) -> str:
        return self.keys[int(self.log_p.argmax())]

    @property
    def label(self) -> str:
        """Where a soft label ties, each of its best options is right."""
        if self.target[self.log_p.argmax()] == self.target.max():
            return self.answer
        return self.keys[int(self.target.argmax())]

    @property
    def is_right(self) -> bool:
        return self.answer == self.label

    @property
    def top_probability(self) -> float:
        return float(self.log_p.max().exp())

    @property
    def flips(self) -> bool:
        return self.reordered_log_p is not None and bool(self.log_p.argmax() != self.reordered_log_p.argmax())


class Bin(TypedDict):
    """The questions whose top probability lies in one tenth of the range, with their means."""

    questions: int
    probability: float
    accuracy: float


class LabelMetrics(TypedDict):
    questions: int
    accuracy: float
    macro_f1: float
    log_loss: float
    brier: float
    calibration_error: float
    reliability: list[Bin]


class DecisionMetrics(LabelMetrics):
    order_flip_rate: float


def decision_metrics(questions: Sequence[Judged]) -> DecisionMetrics:
    return {**label_metrics(questions), "order_flip_rate": fmean(question.flips for question in questions)}


def label_metrics(questions: Sequence[Judged]) -> LabelMetrics:
    reliability = _reliability(questions)
    miscalibration = sum(held["questions"] * abs(held["probability"] - held["accuracy"]) for held in reliability)
    return {
        "questions": len(questions),
        "accuracy": fmean(question.is_right for question in questions),
        "macro_f1": _macro_f1(questions),
        "log_loss": fmean(float(-question.target @ question.log_p) for question in questions),
        "brier": fmean(float((question.log_p.exp() - question.target).square().sum()) for question in questions),
        "calibration_error": miscalibration / len(questions),
        "reliability": reliability,
    }


def _macro_f1(questions: Sequence[Judged]) -> float:
    hits = Counter(question.label for question in questions if question.is_right)
    mentions = Counter(question.label for question in questions)
    mentions.update(question.answer for question in questions)
    return fmean(2 * hits[key] / count for key, count in mentions.items())


def _reliability(questions: Sequence[Judged]) -> list[Bin]:
    groups: list[list[Judged]] = [[] for _ in range(BINS)]
    for question in questions:
        index = min(int(question.top_probability * BINS), BINS - 1)
        groups[index].append(question)
    return [
        Bin(
            questions=len(group),
            probability=fmean(question.top_probability for question in group),
            accuracy=fmean(question.is_right for question in group),
        )
        for group in groups
        if group
    ]


def normalised(text: str) -> str:
    """In lower case, with apostrophes dropped and other punctuation as a space."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    folded = folded.replace("'", "").replace("’", "")
    spaced = "".join(" " if unicodedata.category(char).startswith("P") else char for char in folded)
    return " ".join(spaced.split())


def error_rates(references: list[str], transcripts: list[str]) -> dict[str, float]:
    import jiwer

    plain_references = [normalised(text) for text in references]
    plain_transcripts = [normalised(text) for text in transcripts]
    require(any(plain_references), "the references have no words, so there is no error rate")
    return {
        "wer": jiwer.wer(plain_references, plain_transcripts),
        "cer": jiwer.cer(plain_references, plain_transcripts),
        "exact_wer": jiwer.wer(references, transcripts),
        "exact_cer": jiwer.cer(references, transcripts),
    }
