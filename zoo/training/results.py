"""What a run says of itself: the record in its export, and the result of `finetune`."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

import torch

from refzoo.data.fields import checked_columns
from refzoo.evaluation.figures import Figures
from refzoo.loaders.dtypes import dtype_name
from refzoo.loaders.plain_numbers import plain, plain_tree
from refzoo.model import AnyModel
from refzoo.tasks.base_task import AnyTask

from .checkpoints import validated
from .loop import Trainer
from .recipe import Recipe
from .validation import best_line


def record_run(
    source: AnyModel, task: AnyTask, recipe: Recipe, task_options: Mapping[str, object]
) -> dict[str, object]:
    """The run's base and settings, for the result. They also go into the model's metadata, with any question."""
    options = {name: plain(value) for name, value in task_options.items()}
    options["task"] = task.model.task
    options["question"] = task.asked().get("question")
    options["columns"] = checked_columns(task.reading.columns) or None
    options["dtype"] = None if source.dtype == torch.float32 else dtype_name(source.dtype)
    settings = recipe.recorded() | {name: value for name, value in options.items() if value is not None}
    revision = {"base_revision": source.revision} if source.revision else {}
    record = {"base": source.source or source.name, **revision, "seed": recipe.seed, "recipe": settings}
    if task.teacher:
        record["teacher"] = task.teacher.model.name
    if options["question"]:
        task.model.metadata["trained_question"] = json.dumps(plain_tree(options["question"]))
    task.model.metadata["training"] = json.dumps(record)
    return record


def summary(trainer: Trainer, record: Mapping[str, object], output: Path, log_file: Path) -> Figures:
    log = trainer.log
    last_epoch = [line for line in log if line["epoch"] == log[-1]["epoch"]]
    result = Figures(
        output=str(output),
        task=trainer.task.model.task,
        method=trainer.recipe.method,
        examples=len(trainer.examples),
        steps=len(log),
        **trainer.task.asked(),
        resumed_at=trainer.resumed_at,
        first_epoch_loss=fmean(line["loss"] for line in log if line["epoch"] == 1),
        last_epoch_loss=fmean(line["loss"] for line in last_epoch),
    )
    if "balance_loss" in log[-1]:
        result["last_epoch_balance_loss"] = fmean(line["balance_loss"] for line in last_epoch)
    if trainer.validation:
        best = best_line(log)
        result["best_step"] = best["step"]
        result.update({f"best_{name}": value for name, value in best.items() if name.startswith("eval_")})
        result["improved"] = best["step"] > 0
        result["validation"] = validated(log)
        if not result["improved"]:
            cause = "no step did better on eval_data than step 0, so the export has the weights from before training"
            warnings.warn(f"{cause}; try a lower learning rate", stacklevel=3)
    result.update(stopped_early=len(log) < trainer.steps, **record, log_file=str(log_file))
    return result
