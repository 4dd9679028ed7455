"""Temperatures for a decision model, fitted on rows that it was not trained on."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from refzoo.loaders.saving import check_target
from refzoo.loaders.sources import Source
from refzoo.ops.errors import require

from ..loading import as_model
from ..model import Model
from .data_files import LISTED, Data
from .decision_task import DecisionExample, DecisionTask
from .evaluation import Figures
from .methods import working_copy
from .tasks import training_task

LOWEST, HIGHEST = 0.05, 20.0  # the publisher's range


def calibrate(
    model: Model | Source,
    data: Data,
    output: Source,
    quant: str | None = None,
    question: Any = None,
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
    cause = f"{len(seen)} of its questions are also training rows ({'; '.join(seen[:LISTED])})"
    require(
        not seen, f"{'the calibration data' if isinstance(data, list) else data}: {cause}; calibrate on held-out rows"
    )
    return examples


def fit_temperatures(job: DecisionTask, examples: Sequence[DecisionExample]) -> dict[str, float]:
    """Sets them on the model too. A type with no rows keeps the one it had."""
    by_type: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for example, logits in zip(examples, job.logits(examples), strict=True):
        by_type.setdefault(example.labelled.question.type, []).append(
            (logits, logits.new_tensor(example.labelled.target))
        )
    fitted = {kind: _least_log_loss(pairs) for kind, pairs in by_type.items()}
    for kind, temperature in fitted.items():
        if not 1.01 * LOWEST < temperature < 0.99 * HIGHEST:
            cause = "the rows are too few, or the model gets all of them right or is no better than chance"
            warnings.warn(f"the {kind} temperature ends at its bound, {temperature:.2g}: {cause}", stacklevel=3)
    job.model.module.config = replace(job.model.config, temperatures=job.model.config.temperatures | fitted)
    return fitted


def _least_log_loss(pairs: Sequence[tuple[Tensor, Tensor]]) -> float:
    """The loss is convex in 1/T, with the slope Σ (p − y) · z, so bisection finds its least."""
    low, high = LOWEST, HIGHEST
    while high / low > 1 + 1e-7:
        middle = math.sqrt(low * high)
        slope = sum(float((torch.softmax(logits / middle, 0) - target) @ logits) for logits, target in pairs)
        low, high = (middle, high) if slope > 0 else (low, middle)
    return float(f"{low:.6g}")  # digits that a GGUF's float32 keeps
