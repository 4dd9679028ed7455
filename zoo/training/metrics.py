"""The figures that `evaluate` reports. docs/evaluation.md states each formula."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple, TypedDict

import numpy as np
from torch import Tensor

from .intervals import Interval, bootstrap_interval, ratio_interval, share_interval

BINS = 10


class Judged(NamedTuple):
    keys: list[str]
    target: Tensor
    log_p: Tensor
    reordered_log_p: Tensor | None = None  # with the options in reverse order in the prompt, and put back here
    place: str = ""
    type: str = ""  # a decision's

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
    def log_loss(self) -> float:
        return float(-self.target @ self.log_p)

    @property
    def brier(self) -> float:
        return float((self.log_p.exp() - self.target).square().sum())

    @property
    def prediction(self) -> "Prediction":
        shares = dict(zip(self.keys, self.log_p.exp().tolist(), strict=True))
        return Prediction(
            place=self.place, label=self.label, answer=self.answer, right=self.is_right, probabilities=shares
        )

    @property
    def flips(self) -> bool:
        return self.reordered_log_p is not None and bool(self.log_p.argmax() != self.reordered_log_p.argmax())


class Prediction(TypedDict):
    place: str
    label: str
    answer: str
    right: bool
    probabilities: dict[str, float]


class ClassMetrics(TypedDict):
    precision: float
    recall: float
    f1: float
    support: int  # the questions with this label


class Details(TypedDict):
    intervals: dict[str, Interval]
    per_class: dict[str, ClassMetrics]
    confusion: dict[str, dict[str, int]]  # For each label, how often each answer was given.
    predictions: list[Prediction]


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
        "macro_f1": fmean(figures["f1"] for figures in _per_class(questions).values()),
        "log_loss": fmean(question.log_loss for question in questions),
        "brier": fmean(question.brier for question in questions),
        "calibration_error": miscalibration / len(questions),
        "reliability": reliability,
    }


def details(questions: Sequence[Judged]) -> Details:
    per_class = _per_class(questions)
    pairs = Counter((question.label, question.answer) for question in questions)
    return {
        "intervals": _intervals(questions, list(per_class)),
        "per_class": per_class,
        "confusion": {label: {answer: pairs[label, answer] for answer in per_class} for label in per_class},
        "predictions": [question.prediction for question in questions],
    }


def _per_class(questions: Sequence[Judged]) -> dict[str, ClassMetrics]:
    """For each key that occurs as a label or an answer, in the options' order. A share of nothing counts as 0."""
    hits = Counter(question.label for question in questions if question.is_right)
    labels = Counter(question.label for question in questions)
    answers = Counter(question.answer for question in questions)
    keys = dict.fromkeys(key for question in questions for key in question.keys)
    return {
        key: ClassMetrics(
            precision=hits[key] / max(answers[key], 1),
            recall=hits[key] / max(labels[key], 1),
            f1=2 * hits[key] / (labels[key] + answers[key]),
            support=labels[key],
        )
        for key in keys
        if key in labels or key in answers
    }


def _intervals(questions: Sequence[Judged], classes: Sequence[str]) -> dict[str, Interval]:
    numbers = {key: number for number, key in enumerate(classes)}
    labels = np.array([numbers[question.label] for question in questions])
    answers = np.array([numbers[question.answer] for question in questions])

    def macro_f1(rows: np.ndarray) -> float:
        label, answer = labels[rows], answers[rows]
        hits = np.bincount(label[label == answer], minlength=len(classes))
        mentions = np.bincount(np.concatenate((label, answer)), minlength=len(classes))
        return float(np.mean(2 * hits[mentions > 0] / mentions[mentions > 0]))

    count = len(questions)
    found = {
        "accuracy": share_interval(int((labels == answers).sum()), count),
        "macro_f1": bootstrap_interval(macro_f1, count),
        "log_loss": ratio_interval([question.log_loss for question in questions]),
        "brier": ratio_interval([question.brier for question in questions]),
    }
    if questions[0].reordered_log_p is not None:
        found["order_flip_rate"] = share_interval(sum(question.flips for question in questions), count)
    return {name: interval for name, interval in found.items() if interval}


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
