"""What `finetune` refuses before its first step."""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress

import torch

from refzoo.loaders.extras import require_extra
from refzoo.loaders.memory import OVERRIDE_ADVICE, free_memory, human_size
from refzoo.loaders.shards import is_sharded, own_values
from refzoo.model import AnyModel
from refzoo.ops.errors import RefzooError, require
from refzoo.tasks.base_task import AnyTask

from .loop import Callback, Functions
from .recipe import Recipe

COPIES_IN_FULL_TRAINING = 4  # of each weight: its own values, its gradient and AdamW's two moments


def check_recipe(recipe: Recipe, has_eval_data: bool) -> None:
    needs_validation = recipe.patience or recipe.eval_every
    require(has_eval_data or not needs_validation, "patience and eval_every need eval_data (--eval-data)")
    require_extra("train", "fine-tuning", only=["accelerate", "peft"] if recipe.method == "lora" else ["accelerate"])


def check_functions(functions: Functions, callback: Callback | None) -> None:
    _check_function(callback, "the callback must be a function of one argument, a line of the log", {})
    _check_function(functions.loss, "loss must be a function of two arguments, the module and a batch", None, {})
    _check_function(functions.optimizer, "optimizer must be a function of one argument, the parameter groups", [])


def _check_function(function: Callable[..., object] | None, rule: str, *arguments: object) -> None:
    try:
        with suppress(ValueError):  # Some built-in functions have no signature.
            if function is not None:
                inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise RefzooError(f"{rule}: {error}") from None


def require_one_loss(has_loss: bool, has_teacher: bool, task_options: Mapping[str, object]) -> None:
    require(not (has_loss and has_teacher), "teacher and loss each replace the task's loss; give one")
    is_weighed = task_options["brier"] is not None or task_options["kl"] is not None
    require(not (is_weighed and (has_loss or has_teacher)), "brier and kl weigh the task's own loss; leave them out")


def require_unsharded(model: AnyModel) -> None:
    advice = "give finetune the plain model or its file, with shard=True"
    require(not any(map(is_sharded, model.module.parameters())), f"the model is sharded already; {advice}")


def require_trainable(task: AnyTask, recipe: Recipe) -> None:
    dtype = task.model.dtype
    require(dtype in (torch.float32, torch.bfloat16), "load the model in float32 or bfloat16 to train it")
    if dtype == torch.bfloat16:
        advice = "load the model in float32, and lower the arithmetic with mixed_precision"
        require(recipe.method != "full", f"the method full cannot train bfloat16 weights; use lora, or {advice}")
        require(recipe.mixed_precision != "fp16", "mixed precision in fp16 cannot hold bfloat16 values; use bf16")
    if recipe.method == "full":
        require(not task.model.packed, "packed weights cannot be trained; use lora or head, or leave out packed")
    if recipe.method == "head":
        advice = "use lora or full, or add --task decision or --task classification"
        require(task.head is not None, f"the method head is for decisions and classifiers; {advice}")
    if recipe.shuffle_options:
        require(
            task.model.task == "decision", f"shuffle_options is for decisions, and this is a {task.model.task} model"
        )
    if recipe.method != "lora" and recipe.rank != Recipe.rank:
        warnings.warn(f"rank is for the method lora, and {recipe.method} does not use it", stacklevel=3)


def require_room(model: AnyModel, more_copies: int) -> None:
    """For the method full. The best weights so far and the rounded ones each take one more copy."""
    copies = COPIES_IN_FULL_TRAINING + more_copies
    by_device: Counter[torch.device] = Counter()
    for weight in model.module.parameters():
        if weight.requires_grad:
            missing = copies - 1 if is_sharded(weight) else copies  # Sharding has made the first.
            by_device[weight.device] += missing * own_values(weight).nbytes
    for device, needed in by_device.items():
        free = free_memory(device)
        cause = f"full training needs {human_size(needed)} more memory, and {human_size(free)} are free on {device}"
        require(needed <= free, f"{cause}; use the method lora, or shard over more processes; {OVERRIDE_ADVICE}")
