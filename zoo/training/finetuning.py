"""Fine-tuning from end to end: check the rows, train, export, and check the export."""

import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from refzoo.data.fields import Columns
from refzoo.data.rows import Data, Reading
from refzoo.evaluation.calibration import fit_temperatures, read_held_out
from refzoo.evaluation.evaluating import warn_of_trained_rows
from refzoo.evaluation.figures import Figures
from refzoo.load_options import FLAGS, LoadOptions
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.device_map import Devices
from refzoo.loaders.dtypes import DType
from refzoo.loaders.lora import Factors
from refzoo.loaders.plain_numbers import plain
from refzoo.loading import as_model, load
from refzoo.model import AnyModel, Model
from refzoo.ops.errors import blame, require
from refzoo.tasks.base_task import AnyTask, Example, Loss
from refzoo.tasks.decision_rows import GivenQuestion
from refzoo.tasks.registry import starting_point, training_task
from refzoo.tasks.trained_rows import weights_checksum, write_record

from .accelerating import accelerated, own_devices
from .checkpoints import RunFiles, name_run, run_files
from .checks import check_functions, check_recipe, require_one_loss, require_room, require_trainable, require_unsharded
from .continuing import factors_checksum, recipe_for, take_factors
from .exporting import Target, checked_target, export
from .gradients import own_random_numbers, seed_generators
from .loop import Callback, Functions, Trainer
from .methods import Trainable, frozen_by_user, make_trainable
from .optimizers import MakeOptimizer
from .recipe import Recipe, parse_recipe
from .results import record_run, summary
from .rounding import quantised_start, typical_step
from .sharding import Passes, ShardedPasses, check_sharding, load_unread
from .validation import Validation

if TYPE_CHECKING:  # accelerate is in the extra `train`.
    from accelerate import Accelerator


class Examples(NamedTuple):
    to_train: list[Example]
    to_validate: list[Example]
    to_calibrate: list[Example]
    trained_before: set[str]  # the fingerprints of the rows of earlier runs


def finetune(
    model: AnyModel | Source,
    data: Data,
    output: Source,
    method: str = "lora",
    task: str | None = None,
    *,
    eval_data: Data | None = None,
    columns: Columns | None = None,
    format: str | None = None,
    window: int | None = None,
    language: str | None = None,
    adapter_only: bool = False,
    callback: Callback | None = None,
    log_with: str | Sequence[str] | None = None,
    question: GivenQuestion | None = None,
    brier: float | None = None,
    kl: float | None = None,
    calibration_data: Data | None = None,
    quant: str | None = None,
    teacher: AnyModel | Source | None = None,
    loss: Loss | None = None,
    optimizer: MakeOptimizer | None = None,
    shard: bool = False,
    device: Devices | None = None,
    dtype: DType | None = None,
    packed: bool = False,
    **settings: Any,
) -> Figures:
    """Trains a copy of `model` and writes it to `output`. Called again after a kill, it resumes.

    `task="decision"` or `task="classification"` puts a new head on a language model. `settings` are the fields of
    `Recipe`, such as `epochs`, `lr`, `batch_size` and `seed`, and the options of `load`.
    With `dtype="bfloat16"`, the frozen weights are of that type, and the trained ones float32.
    The export is float32 unless `quant` asks for less. Training sees the weights as a block type rounds them.
    `teacher` makes the loss the KL from that model's predictions. `loss(module, batch)` replaces it altogether.
    `optimizer(parameter_groups)` replaces AdamW.
    `shard` spreads the weights and the optimiser's state over the processes of `accelerate launch`.

    With `eval_data`, the weights with the least loss on it are exported: those of step 0, if no step `improved` it.
    `adapter_only` writes the LoRA alone. An adapter then trains on as itself; otherwise it is merged into its base.
    `callback` gets each line of the log, and stops the run by returning True. `log_with` names accelerate's trackers.
    """
    options = _take_load_options(settings, model, task, device=device, dtype=dtype, packed=packed)
    task_options: dict[str, Any] = {"brier": brier, "kl": kl, "window": window, "language": language}
    functions = Functions(loss, optimizer)
    recipe = parse_recipe(method, settings)
    stated = [name for name, value in settings.items() if value is not None]
    needs_source = isinstance(model, Model) or teacher == model  # Otherwise nothing reads its weights again.
    check_functions(functions, callback)
    require_one_loss(loss is not None, teacher is not None, task_options)
    check_recipe(recipe, eval_data is not None)

    with ExitStack() as stack:
        accelerator = stack.enter_context(accelerated(model, options, recipe, log_with, output, shard))
        if shard:
            check_sharding(recipe, accelerator, options, calibration_data is not None)
        options["device"] = own_devices(model, options, accelerator)
        source = (
            load_unread(cast(Source, model), **options) if shard and not needs_source else as_model(model, **options)
        )
        require_unsharded(source)
        stack.enter_context(own_random_numbers(source.devices.values()))
        seed_generators(recipe.seed % 2**64, source.devices.values())  # This initialises a new head and adapters.
        trained, data = starting_point(source, task, data, Reading(columns, format))
        job = training_task(trained, question=question, columns=columns, format=format, **task_options)
        require_trainable(job, recipe)
        target = checked_target(output, quant, adapter_only, source, trained, recipe)
        if teacher is not None:
            _add_teacher(job, source if teacher == model else teacher)
        examples = _read_examples(job, recipe, data, eval_data, calibration_data)
        warn_of_trained_rows(job, examples.to_validate, "eval_data: the model is trained on")
        has_weights = any(example.importance != 1 for example in examples.to_train)
        require(
            not (loss and has_weights), "a row's weight and class_weights are for the task's own loss, not for loss="
        )
        frozen = frozen_by_user(job, recipe)

        factors = take_factors(trained, not needs_source) if adapter_only and source.origin.adapter else {}
        if factors:
            recipe = recipe_for(factors, trained, recipe, stated)
        passes = ShardedPasses(trained) if shard else Passes()

        files_of = partial(_files, job, examples, frozen, target, _other_settings(job, functions, brier, kl, factors))
        recipe, blocks = _settle_recipe(recipe, job, trained.task != source.task, target, files_of, stack)
        if optimizer:
            recipe = recipe.left_to_optimizer(stated)
        record = record_run(source, job, recipe, task_options)
        files = files_of(recipe)
        if recipe.method == "full":
            require_room(trained, bool(examples.to_validate) + bool(blocks))

        trainable = make_trainable(job, recipe, frozen, blocks, factors)
        trainer = _new_trainer(job, examples, trainable, recipe, accelerator, functions, passes)
        trainer.resume(files)
        trainer.run(files, callback)
        result = summary(trainer, record, target.path, files.log)
        if trainer.saves:
            _write_model(trainer, trainable, examples, target, result, files)
        accelerator.wait_for_everyone()
    return result


def _take_load_options(
    settings: dict[str, Any], model: AnyModel | Source, task: str | None, **named: object
) -> LoadOptions:
    """Takes them out of `settings`, which leaves the recipe's."""
    options = {name: settings.pop(name) for name in FLAGS if name in settings}
    options |= {name: value for name, value in named.items() if value is not None}
    if task == "text" and not isinstance(model, Model):
        options["task"] = task  # This opens the language model in an embedder's or a reranker's folder.
    return cast(LoadOptions, options)


def _add_teacher(task: AnyTask, teacher: AnyModel | Source) -> None:
    student = task.model
    with blame("teacher"):
        if not isinstance(teacher, Model):
            teacher = load(teacher, student.device, student.dtype, context=student.context)
        require(teacher.task == student.task, f"it is a {teacher.task} model, and cannot teach a {student.task} model")
        task.learn_from(training_task(teacher))


def _read_examples(
    task: AnyTask, recipe: Recipe, data: Data, eval_data: Data | None, calibration_data: Data | None
) -> Examples:
    """All the data is read here, so that a bad row is found before the first step."""
    to_train = task.read(data)
    if recipe.class_weights:
        to_train = task.with_class_weights(to_train, recipe.class_weights)
    if recipe.method == "lora":
        task.check_before_lora(to_train)
    trained_before = task.trained_rows
    task.trained_rows = trained_before | {task.fingerprints(example)[0] for example in to_train}
    with blame("eval_data"):
        to_validate = [] if eval_data is None else task.read(eval_data, "validate")
    to_calibrate = [] if calibration_data is None else read_held_out(task, calibration_data)
    return Examples(to_train, to_validate, to_calibrate, trained_before)


def _other_settings(
    task: AnyTask, functions: Functions, brier: float | None, kl: float | None, factors: Mapping[str, Factors]
) -> list[object]:
    """What the run's name covers besides the model, the examples and the recipe."""
    settings = [plain(brier), plain(kl)]
    if task.teacher:
        settings.append(weights_checksum(task.teacher.model))
    if any(functions):
        settings += [bool(functions.loss), bool(functions.optimizer)]
    if factors:
        settings.append(factors_checksum(factors))
    return settings


def _files(
    task: AnyTask, examples: Examples, frozen: list[str], target: Target, others: list[object], recipe: Recipe
) -> RunFiles:
    name = name_run(task.model, examples.to_train, examples.to_validate, frozen, recipe, *others)
    return run_files(target.path, name, task.model)


def _settle_recipe(
    recipe: Recipe,
    task: AnyTask,
    is_new_head: bool,
    target: Target,
    files_of: Callable[[Recipe], RunFiles],
    stack: ExitStack,
) -> tuple[Recipe, Mapping[str, Stored]]:
    """The recipe with its defaults, and any blocks that training goes through. Their file lasts as long as `stack`."""
    plain_recipe = recipe.completed(is_new_head)
    if not target.block_kind or files_of(plain_recipe).are_of_a_release:
        return plain_recipe, {}
    model = task.model
    model.origin = stack.enter_context(quantised_start(model, target.block_kind, target.path, bool(task.teacher)))
    blocks = model.origin.stored
    return replace(recipe, quant=target.block_kind.lower()).completed(is_new_head, typical_step(blocks)), blocks


def _new_trainer(
    task: AnyTask,
    examples: Examples,
    trainable: Trainable,
    recipe: Recipe,
    accelerator: "Accelerator",
    functions: Functions,
    passes: Passes,
) -> Trainer:
    if recipe.mixed_precision == "fp16":  # PyTorch's scaler does not wait for its factor to reach the CPU.
        is_on_cpu = any(weight.is_cpu for weight in trainable.weights.values())
        require(not is_on_cpu, "fp16 cannot train weights on the CPU; use bf16")
    to_train, to_validate = examples.to_train, examples.to_validate
    if task.teacher:
        with blame("teacher"):
            to_train = task.taught(to_train)
            to_validate = task.taught(to_validate) if to_validate else []
    if recipe.method == "head" and functions.loss is None:  # A user's loss runs the whole module.
        shuffler = random.Random(f"{recipe.seed} orders") if recipe.shuffle_options else None
        to_train = task.with_states(to_train, shuffler)
        to_validate = task.with_states(to_validate)
    validation = Validation(task, to_validate, passes) if to_validate else None
    return Trainer(task, to_train, trainable, recipe, accelerator, validation, functions, passes)


def _write_model(
    trainer: Trainer, trainable: Trainable, examples: Examples, target: Target, result: Figures, files: RunFiles
) -> None:
    """Calibrates and exports the model, and adds both outcomes to `result`. The checkpoints are then not needed."""
    task = trainer.task
    if examples.to_calibrate:
        result.update(fit_temperatures(task, examples.to_calibrate))
    is_untrained = result.get("best_step") == 0
    write_record(task.model, files.output, examples.trained_before if is_untrained else task.trained_rows)
    result["export"] = export(task, examples.to_train, target, trainer.recipe, trainable.roundings, trainer.passes)
    for checkpoint in (files.checkpoint, *trainer.checkpoints_found):
        checkpoint.unlink(missing_ok=True)
