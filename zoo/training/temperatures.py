"""Finds the temperature that gives a decision model's logits the least log loss."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The publisher keeps temperatures in this range.
LOWEST = 0.05
HIGHEST = 20.0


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


def is_at_bound(temperature: float) -> bool:
    return not 1.01 * LOWEST < temperature < 0.99 * HIGHEST
