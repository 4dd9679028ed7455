"""Fine-tuning from end to end: check the rows, train, export, and check the export."""

import json
import random
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack, cast

import torch

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.loaders.extras import require_extra
from refzoo.loaders.memory import OVERRIDE_ADVICE, free_memory, human_size
from refzoo.loaders.plain_numbers import plain
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.ops.errors import blame, require

from ..devices import Devices, is_one_device
from ..loading import as_model, parse_device, parse_spread
from ..model import AnyModel, Model
from ..text.language import LanguageModel
from .base_task import AnyTask, Example
from .data_files import Data
from .decision_rows import GivenQuestion
from .end_tokens import warn_of_untrained_ends
from .evaluation import warn_of_trained_rows
from .exporting import checked_target, export
from .fields import Columns, checked_columns
from .figures import Figures
from .loop import Callback, Trainer
from .methods import frozen_by_user, make_trainable, working_copy
from .processes import Accelerator, accelerated, require_one_device
from .randomness import own_random_numbers, seed_generators
from .recipe import Recipe, TrainingSettings, parse_recipe
from .run_files import own_checkpoints, run_files, trackers_folder
from .run_names import name_run
from .tasks import as_taken_for, chosen_task, task_named, training_task
from .token_task import TokenExample
from .validation import Validation, best_line, validated

COPIES_IN_FULL_TRAINING = 4  # of each weight: its own values, its gradient and AdamW's two moments


def finetune(
    model: AnyModel | Source,
    data: Data,
    output: Source,
    method: str = "lora",
    task: str | None = None,
    *,
    eval_data: Data | None = None,
    columns: Columns | None = None,
    window: int | None = None,
    adapter_only: bool = False,
    callback: Callback | None = None,
    log_with: str | Sequence[str] | None = None,
    question: GivenQuestion | None = None,
    brier: float | None = None,
    kl: float | None = None,
    calibration_data: Data | None = None,
    quant: str | None = None,
    device: Devices | None = None,
    gpu_layers: int | None = None,
    packed: bool = False,
    tokenizer: Source | Tokenizer | None = None,
    revision: str | None = None,
    base: Source | None = None,
    context: int | None = None,
    **settings: Unpack[TrainingSettings],
) -> Figures:
    """Trains a copy of `model` and writes it to `output`. Called again after a kill, it resumes.

    `task="decision"` or `task="classification"` puts a new head on a language model. `settings` are the fields of
    `Recipe`, such as `epochs`, `lr`, `batch_size` and `seed`. The export is float32 unless `quant` asks for less.
    Where `model` is an adapter, the export is a whole model, with that adapter merged into its base.

    With `eval_data`, the weights with the least loss on it are exported. `adapter_only` writes the LoRA alone.
    `callback` gets each line of the log, and stops the run by returning True. `log_with` names accelerate's trackers.
    """
    recipe = parse_recipe(method, settings)
    needs_validation = recipe.patience or recipe.eval_every
    require(eval_data is not None or not needs_validation, "patience and eval_every need eval_data (--eval-data)")
    require(callback is None or callable(callback), f"the callback must be a function, not {callback!r}")
    require(isinstance(log_with, Sequence | None), f"log_with names trackers, such as tensorboard, not {log_with!r}")
    _warn_of_unused_settings(recipe)
    trackers = [log_with] if isinstance(log_with, str) else list(log_with or ())
    folder = trackers_folder(user_path(output)) if trackers else None
    require_extra("train", "fine-tuning", only=recipe.packages)
    kind_of_device = _training_device(model, device, gpu_layers, packed)
    with accelerated(recipe.mixed_precision, kind_of_device, trackers, folder) as accelerator, ExitStack() as stack:
        loaded = as_model(
            model,
            device=_device_to_load(model, device, gpu_layers, accelerator),
            gpu_layers=gpu_layers,
            packed=packed,
            tokenizer=tokenizer,
            revision=revision,
            base=base,
            context=context,
            task=_task_to_load(model, task),
        )
        source = as_taken_for(loaded, task)
        kind = chosen_task(source, task)
        _require_trainable(source, recipe)
        devices = set(source.devices.values())
        stack.enter_context(own_random_numbers(devices))
        seed_generators(recipe.seed % 2**64, devices)  # A new head and the adapters draw their first values from this.
        trained, data = kind.starting_point(working_copy(source), data, columns)
        job = training_task(trained, question=question, brier=brier, kl=kl, columns=columns, window=window)
        _require_head(job, recipe)
        recipe = recipe.completed(new_head=trained.task != source.task)
        target = checked_target(output, quant, adapter_only, source, trained, recipe)

        examples = _training_examples(job, data, recipe)
        record = _record(source, job, recipe, brier=plain(brier), kl=plain(kl), window=plain(window))
        trained.metadata |= job.notes(examples) | {"training": json.dumps(record)}
        with blame("eval_data"):
            to_validate = [] if eval_data is None else job.read(eval_data, "validate")
        warn_of_trained_rows(job, to_validate, "eval_data: the model is trained on")
        held_out = [] if calibration_data is None else job.held_out(calibration_data)
        frozen = frozen_by_user(job, recipe)
        identities = _identities(examples, to_validate, frozen)
        files = run_files(target.path, name_run(trained, identities, recipe, plain(brier), plain(kl)))

        trainer = _new_trainer(job, examples, to_validate, frozen, recipe, accelerator)
        earlier = own_checkpoints(files, trainer)
        if earlier:
            trainer.resume(earlier[0])
        if folder:
            with blame(folder):
                accelerator.init_trackers(files.output.name, _as_scalars(recipe.recorded()))
        trainer.run(files.checkpoint, files.log, callback)
        trainer.adamw.state.clear()  # This makes room to load the export.

        result = _summary(trainer, record, target.path, files.log)
        if accelerator.is_main_process:
            if held_out:
                result.update(job.fit_temperatures(held_out))
            result["export"] = export(job, examples, target, recipe)
            for checkpoint in (files.checkpoint, *earlier):
                checkpoint.unlink(missing_ok=True)
        accelerator.wait_for_everyone()
    return result


def _training_examples(job: AnyTask, data: Data, recipe: Recipe) -> list[Example]:
    examples = job.read(data)
    if recipe.shuffle_options:
        job.check_shuffling(examples)
    if recipe.class_weights:
        examples = job.with_class_weights(examples, recipe.class_weights)
    if recipe.method == "lora" and isinstance(job.model, LanguageModel):
        warn_of_untrained_ends(job.model, cast(list[TokenExample], examples))
    return examples


def _warn_of_unused_settings(recipe: Recipe) -> None:
    for name in ("targets", "rank"):
        if recipe.method != "lora" and getattr(recipe, name) not in (getattr(Recipe, name), [], ()):
            warnings.warn(f"{name} is for the method lora, and {recipe.method} does not use it", stacklevel=3)
    if recipe.method == "head" and recipe.lr and recipe.head_lr not in (None, recipe.lr):
        warnings.warn("the method head has one learning rate, so lr is used and head_lr is not", stacklevel=3)


def _record(source: AnyModel, job: AnyTask, recipe: Recipe, **task_options: object) -> dict[str, object]:
    """What the result and the export say of the run."""
    revision = {"base_revision": source.revision} if source.revision else {}
    task_options["task"] = job.model.task
    task_options["question"] = job.asked().get("question")
    task_options["columns"] = checked_columns(job.columns) or None
    settings = recipe.recorded() | {name: value for name, value in task_options.items() if value is not None}
    return {"base": source.source or source.name, **revision, "seed": recipe.seed, "recipe": settings}


def _as_scalars(settings: Mapping[str, object]) -> dict[str, object]:
    """TensorBoard takes no other settings."""
    return {name: value if isinstance(value, int | float) else str(value) for name, value in settings.items()}


def _identities(examples: Sequence[Example], to_validate: Sequence[Example], frozen: Sequence[str]) -> Iterator[object]:
    """For the run's name. What a run does not have adds nothing to it."""
    yield from (example.identity for example in examples)
    yield from (("validation", example.identity) for example in to_validate)
    yield from (("frozen", name) for name in frozen)


def _task_to_load(model: AnyModel | Source, task: str | None) -> str | None:
    """Whoever names the task text means the language model in the file, whatever else the file is for."""
    means_text = task is not None and task_named(task) == LanguageModel.task
    return LanguageModel.task if means_text and not isinstance(model, Model) else None


def _training_device(
    model: AnyModel | Source, device: Devices | None, gpu_layers: int | None, packed: bool
) -> torch.device | None:
    """The one that accelerate is started for, which is a GPU if any layer is on one. None leaves it the choice."""
    if device is not None and is_one_device(device) and gpu_layers is None:
        device = parse_device(device)
        require(not device.index, "accelerate chooses the GPU; select one with CUDA_VISIBLE_DEVICES")
        return device
    if isinstance(model, Model):
        devices = list(model.devices.values())
    elif device is not None or gpu_layers is not None:
        devices = parse_spread(device or "cpu", gpu_layers).devices
    else:
        return torch.device("cpu") if packed else None
    return next((device for device in devices if device.type != "cpu"), devices[0])


def _device_to_load(
    model: AnyModel | Source, device: Devices | None, gpu_layers: int | None, accelerator: Accelerator
) -> Devices:
    """Under a launcher, each process takes the device that accelerate has given it."""
    if accelerator.num_processes > 1:
        require_one_device(model, device, gpu_layers)
        return accelerator.device
    if device is not None:
        return device
    if isinstance(model, Model):
        return model.devices
    return accelerator.device if gpu_layers is None else "cpu"


def _require_trainable(model: AnyModel, recipe: Recipe) -> None:
    is_wide = model.dtype == torch.float32
    require(is_wide, "load the model in float32 to train it; mixed_precision lowers the arithmetic")
    if recipe.method == "full":
        require(not model.packed, "packed weights cannot be trained; use lora or head, or leave out packed")


def _require_head(job: AnyTask, recipe: Recipe) -> None:
    if recipe.method == "head":
        advice = "use lora or full, or add --task decision or --task classification"
        require(job.head is not None, f"the method head is for decisions and classifiers; {advice}")


def _new_trainer(
    job: AnyTask,
    examples: Sequence[Example],
    to_validate: Sequence[Example],
    frozen: Collection[str],
    recipe: Recipe,
    accelerator: Accelerator,
) -> Trainer:
    if recipe.method == "full":
        _require_room(job.model, COPIES_IN_FULL_TRAINING + (1 if to_validate else 0))
    weights = make_trainable(job, recipe, frozen)
    if recipe.mixed_precision == "fp16":  # PyTorch's scaler does not wait for its factor to reach the CPU.
        for name, weight in weights.items():
            require(not weight.is_cpu, f"fp16 cannot train weights on the CPU, such as {name}; use bf16")
    if recipe.method == "head":
        shuffler = random.Random(f"{recipe.seed} orders") if recipe.shuffle_options else None
        examples = job.with_states(examples, shuffler)
        to_validate = job.with_states(to_validate)
    return Trainer(job, examples, weights, recipe, accelerator, Validation(job, to_validate) if to_validate else None)


def _require_room(model: AnyModel, copies: int) -> None:
    by_device: Counter[torch.device] = Counter()
    for weight in model.module.parameters():
        by_device[weight.device] += copies * weight.nbytes if weight.requires_grad else 0
    for device, needed in by_device.items():
        free = free_memory(device)
        cause = f"full training needs {human_size(needed)} more memory, and {human_size(free)} are free on {device}"
        require(needed <= free, f"{cause}; use the method lora; {OVERRIDE_ADVICE}")


def _summary(trainer: Trainer, record: Mapping[str, object], output: Path, log_file: Path) -> Figures:
    log = trainer.log
    last_epoch = log[-1]["epoch"]
    result = Figures(
        output=str(output),
        task=trainer.task.model.task,
        method=trainer.recipe.method,
        examples=len(trainer.examples),
        steps=len(log),
        **trainer.task.asked(),
        resumed_at=trainer.resumed_at,
        first_epoch_loss=trainer.epoch_loss(1),
        last_epoch_loss=trainer.epoch_loss(last_epoch),
    )
    if (balance := trainer.epoch_balance_loss(last_epoch)) is not None:
        result["last_epoch_balance_loss"] = balance
    if trainer.validation:
        best = best_line(log)
        result["best_step"] = best["step"]
        result.update({f"best_{name}": value for name, value in best.items() if name.startswith("eval_")})
        result["validation"] = validated(log)
    result.update(stopped_early=len(log) < trainer.steps, **record, log_file=str(log_file))
    return result
