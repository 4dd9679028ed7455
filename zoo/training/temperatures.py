"""Finds the temperature that gives a decision model's logits the least log loss."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The publisher keeps temperatures in this range.
LOWEST = 0.05
HIGHEST = 20.0
FEW_QUESTIONS = 100
FEW_WRONG = 10


class Scored(NamedTuple):
    logits: Tensor  # [options], before any temperature
    target: Tensor  # [options]


def least_log_loss(questions: Sequence[Scored]) -> float:
    """The loss is convex in 1/T, with the slope Σ (p − y) · z, so bisection finds its least."""
    low, high = LOWEST, HIGHEST
    while high / low > 1 + 1e-7:
        middle = math.sqrt(low * high)
        slope = sum(float((torch.softmax(logits / middle, 0) - target) @ logits) for logits, target in questions)
        if slope > 0:
            low = middle
        else:
            high = middle
    return float(f"{low:.6g}")  # A GGUF's float32 keeps this many digits.


def log_loss(question: Scored, temperature: float) -> float:
    return float(-question.target @ (question.logits / temperature).log_softmax(0))


def fitted_temperature(kind: str, questions: Sequence[Scored]) -> float:
    """With a warning where it is not to be trusted. A temperature is learnt mostly from the wrong answers."""
    temperature = least_log_loss(questions)
    wrong = sum(bool(target[logits.argmax()] < 1) for logits, target in questions)
    if not 1.01 * LOWEST < temperature < 0.99 * HIGHEST:
        cause = "the rows are too few, or the model gets all of them right or is no better than chance"
        warnings.warn(f"the {kind} temperature ends at its bound, {temperature:.2g}: {cause}", stacklevel=4)
    elif len(questions) < FEW_QUESTIONS or wrong < FEW_WRONG:
        cause = f"{len(questions)} {kind} questions, {wrong} of them answered wrongly, are too few to calibrate on"
        advice = f"it takes about {FEW_QUESTIONS} rows and {FEW_WRONG} wrong answers"
        warnings.warn(f"{cause}, and new rows may fare worse than before; {advice}", stacklevel=4)
    return temperature
