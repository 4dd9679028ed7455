"""Temperatures for a decision model or a classifier, fitted on rows that it was not trained on."""

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Unpack, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from refzoo.data.fields import Columns
from refzoo.data.rows import LISTED, Data
from refzoo.load_options import LoadOptions
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.loaders.saving import check_target
from refzoo.loading import as_model
from refzoo.model import AnyModel
from refzoo.ops.errors import RefzooError, require
from refzoo.tasks.base_task import AnyTask, Example
from refzoo.tasks.classifier_task import ClassifierExample, ClassifierTask
from refzoo.tasks.decision_rows import GivenQuestion
from refzoo.tasks.decision_task import DecisionExample, DecisionTask
from refzoo.tasks.registry import training_task, working_copy
from refzoo.tasks.trained_rows import write_record

from .figures import Figures

# The publisher keeps temperatures in this range.
LOWEST = 0.05
HIGHEST = 20.0
FEW_QUESTIONS = 100
FEW_WRONG = 10

Scored = tuple[Tensor, Tensor]  # a question's logits before any temperature, and its target


def calibrate(
    model: AnyModel | Source,
    data: Data,
    output: Source,
    quant: str | None = None,
    question: GivenQuestion | None = None,
    *,
    columns: Columns | None = None,
    format: str | None = None,
    **load_options: Unpack[LoadOptions],
) -> Figures:
    """Fits a temperature for each question type in `data`, or one for a classifier, and writes the model."""
    calibrated = working_copy(as_model(model, **load_options))
    check_target(output, quant, calibrated.config)
    if calibrated.origin.adapter:
        is_in_place = user_path(output).resolve() == Path(calibrated.source).resolve()
        advice = "to keep an adapter, calibrate as it is trained, with finetune --calibrate"
        require(not is_in_place, f"{output}: calibrate writes a whole model, which cannot replace an adapter; {advice}")
        warnings.warn(f"{output} will be a whole model, with the adapter merged into its base; {advice}", stacklevel=2)
    task = training_task(calibrated, question=question, columns=columns, format=format)
    fitted = fit_temperatures(task, read_held_out(task, data))
    if task.trained_rows:
        write_record(calibrated, Path(os.path.abspath(user_path(output))), task.trained_rows)
    path = calibrated.save(output, quant)
    return Figures(output=str(path), **fitted)


def read_held_out(task: AnyTask, data: Data) -> list[Example]:
    has_options = isinstance(task, DecisionTask | ClassifierTask)
    require(has_options, f"temperatures are for decision models and classifiers, and this is a {task.model.task} model")
    examples = task.read(data, "evaluate")
    seen = [example.place for example in task.trained_on(examples)]
    if seen:
        name = data if isinstance(data, str | os.PathLike) else "the calibration data"
        cause = f"{len(seen)} of its {task.unit} are also training rows ({'; '.join(seen[:LISTED])})"
        raise RefzooError(f"{name}: {cause}; calibrate on held-out rows")
    return examples


def fit_temperatures(task: AnyTask, held_out: Sequence[Example]) -> dict[str, object]:
    """Sets them on the task's model, a working copy."""
    if task.model.task == "classification":
        return _fit_classifier(cast(ClassifierTask, task), cast(Sequence[ClassifierExample], held_out))
    return _fit_decisions(cast(DecisionTask, task), cast(Sequence[DecisionExample], held_out))


def _fit_classifier(task: ClassifierTask, examples: Sequence[ClassifierExample]) -> dict[str, object]:
    """The head is linear, so dividing its weights divides the logits, in every program that runs the model."""
    texts = [(text.log_p, text.log_p.new_tensor(text.target)) for text in task.judge(examples)]
    kind = task.model.task
    temperature = _fitted_temperature(kind, texts)
    for weight in task.head.parameters():
        weight.data = weight.data / temperature  # The caller's model may share the old values.
    return _result({kind: texts}, {}, {kind: temperature})


def _fit_decisions(task: DecisionTask, examples: Sequence[DecisionExample]) -> dict[str, object]:
    """A question type with no rows keeps its temperature."""
    by_type: dict[str, list[Scored]] = defaultdict(list)
    for example, logits in zip(examples, task.logits(examples), strict=True):
        by_type[example.labelled.question.type].append((logits, logits.new_tensor(example.target)))
    fitted = {kind: _fitted_temperature(kind, questions) for kind, questions in by_type.items()}
    config = task.model.config
    task.model.module.config = replace(config, temperatures=config.temperatures | fitted)
    return _result(by_type, config.temperatures, fitted)


def _result(
    by_type: Mapping[str, Sequence[Scored]], before: Mapping[str, float], fitted: Mapping[str, float]
) -> dict[str, object]:
    def mean_loss(temperatures: Mapping[str, float]) -> float:
        scaled = [
            (logits / temperatures.get(kind, 1.0), target) for kind in by_type for logits, target in by_type[kind]
        ]
        return fmean(float(F.cross_entropy(logits, target)) for logits, target in scaled)

    return {"temperatures": fitted, "log_loss_before": mean_loss(before), "log_loss_after": mean_loss(fitted)}


def least_log_loss(questions: Sequence[Scored]) -> float:
    """The loss is convex in 1/T, with the slope Σ (p − y) · z, so bisection finds its minimum."""
    low = LOWEST
    high = HIGHEST
    while high / low > 1 + 1e-7:
        middle = math.sqrt(low * high)
        slope = sum(float((torch.softmax(logits / middle, 0) - target) @ logits) for logits, target in questions)
        if slope > 0:
            low = middle
        else:
            high = middle
    return float(f"{low:.6g}")  # A GGUF's float32 keeps this many digits.


def _fitted_temperature(kind: str, questions: Sequence[Scored]) -> float:
    """Warns where the result is unreliable. A temperature is learnt mostly from the wrong answers."""
    temperature = least_log_loss(questions)
    wrong = sum(bool(target[logits.argmax()] < 1) for logits, target in questions)
    is_at_a_bound = not 1.01 * LOWEST < temperature < 0.99 * HIGHEST
    if is_at_a_bound or len(questions) < FEW_QUESTIONS or wrong < FEW_WRONG:
        found = f"the {kind} temperature of {temperature:.2g} may do harm on new rows"
        cause = f"{len(questions)} answers with {wrong} wrong ones are too few, or the model only guesses"
        warnings.warn(
            f"{found}: {cause}; it takes about {FEW_QUESTIONS} rows and {FEW_WRONG} wrong answers", stacklevel=5
        )
    return temperature
