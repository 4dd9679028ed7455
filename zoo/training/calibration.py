"""Temperatures for a decision model, fitted on rows that it was not trained on."""

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.saving import check_target
from refzoo.ops.errors import RefzooError, require

from ..loading import as_model
from ..model import Model
from .data_files import LISTED, Data
from .decision_rows import GivenQuestion
from .decision_task import DecisionExample, DecisionTask
from .figures import Figures
from .methods import working_copy
from .tasks import training_task

# The publisher keeps temperatures in this range.
LOWEST = 0.05
HIGHEST = 20.0


class Scored(NamedTuple):
    logits: Tensor  # [options], before any temperature
    target: Tensor  # [options]


def calibrate(
    model: Model | Source,
    data: Data,
    output: Source,
    quant: str | None = None,
    question: GivenQuestion | None = None,
    **load_options: Any,
) -> Figures:
    """Fits a temperature for each question type in `data`, and writes the model with them."""
    check_target(output, quant, "decision")
    job = training_task(working_copy(as_model(model, **load_options)), question=question)
    temperatures = fit_temperatures(job, held_out(job, data))
    return Figures(output=str(job.model.save(output, quant)), temperatures=temperatures)


def held_out(job: DecisionTask, data: Data) -> list[DecisionExample]:
    require(job.model.task == "decision", f"temperatures are for decision models, and this is a {job.model.task} model")
    examples = job.read(data, "evaluate")
    seen = [example.place for example in job.trained_on(examples)]
    if seen:
        name = data if isinstance(data, str | os.PathLike) else "the calibration data"
        cause = f"{len(seen)} of its questions are also training rows ({'; '.join(seen[:LISTED])})"
        raise RefzooError(f"{name}: {cause}; calibrate on held-out rows")
    return examples


def fit_temperatures(job: DecisionTask, examples: Sequence[DecisionExample]) -> dict[str, float]:
    """Sets them on the model too. A type with no rows keeps the one it had."""
    by_type: dict[str, list[Scored]] = defaultdict(list)
    for example, logits in zip(examples, job.logits(examples), strict=True):
        target = logits.new_tensor(example.labelled.target)
        by_type[example.labelled.question.type].append(Scored(logits, target))
    fitted = {kind: _least_log_loss(questions) for kind, questions in by_type.items()}
    for kind, temperature in fitted.items():
        if not 1.01 * LOWEST < temperature < 0.99 * HIGHEST:
            cause = "the rows are too few, or the model gets all of them right or is no better than chance"
            warnings.warn(f"the {kind} temperature ends at its bound, {temperature:.2g}: {cause}", stacklevel=3)
    job.model.module.config = replace(job.model.config, temperatures=job.model.config.temperatures | fitted)
    return fitted


def _least_log_loss(questions: Sequence[Scored]) -> float:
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
