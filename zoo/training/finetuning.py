"""Fine-tuning from end to end: check the rows, train, export, and check the export."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import torch

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.extras import require_extra
from refzoo.loaders.memory import OVERRIDE_ADVICE, free_memory, human_size
from refzoo.loaders.plain_numbers import plain
from refzoo.loaders.saving import check_target, save
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.ops.errors import require

from ..loading import Device, as_model, chosen_context, load, parse_device
from ..model import AnyModel, Model
from ..text.language import LanguageModel
from .base_task import AnyTask, Example
from .data_files import Data
from .decision_rows import GivenQuestion
from .evaluation import differences
from .figures import Differences, Figures
from .loop import Trainer
from .methods import detach_adapters, make_trainable, working_copy
from .processes import Accelerator, accelerated
from .recipe import Recipe, TrainingSettings, parse_recipe
from .run_files import own_checkpoints, run_files
from .run_names import name_run
from .tasks import as_taken_for, chosen_task, task_named, training_task

# The export is checked on at most this many rows, and on about this many scored tokens.
PROBES = 16
PROBE_TOKENS = 1024
COPIES_IN_FULL_TRAINING = 4  # of each weight: its own values, its gradient and AdamW's two moments


def finetune(
    model: AnyModel | Source,
    data: Data,
    output: Source,
    method: str = "lora",
    task: str | None = None,
    *,
    question: GivenQuestion | None = None,
    brier: float | None = None,
    kl: float | None = None,
    calibration_data: Data | None = None,
    quant: str | None = None,
    device: Device | None = None,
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
    """
    recipe = parse_recipe(method, settings)
    require_extra("train", "fine-tuning", only=recipe.packages)
    device = _training_device(model, device, packed)
    with accelerated(recipe.mixed_precision, device) as accelerator, torch.random.fork_rng():
        loaded = as_model(
            model,
            device=accelerator.device,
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
        torch.manual_seed(recipe.seed % 2**64)  # A new head and the adapters draw their first values from this.
        trained, data = kind.starting_point(working_copy(source), data)
        job = training_task(trained, question=question, brier=brier, kl=kl)
        _require_head(job, recipe)
        recipe = recipe.completed(new_head=trained.task != source.task)
        path, _ = check_target(output, quant, trained.config, trained.tokenizer)

        examples = job.read(data)
        trained.metadata |= job.notes(examples)
        held_out = [] if calibration_data is None else job.held_out(calibration_data)
        identities = (example.identity for example in examples)
        files = run_files(path, name_run(trained, identities, recipe, plain(brier), plain(kl)))

        trainer = _new_trainer(job, examples, recipe, accelerator)
        earlier = own_checkpoints(files, trainer)
        if earlier:
            trainer.resume(earlier[0])
        trainer.run(files.checkpoint, files.log)
        trainer.adamw.state.clear()  # This makes room to load the export.

        result = _summary(trainer, path, files.log)
        if accelerator.is_main_process:
            if held_out:
                result["temperatures"] = job.fit_temperatures(held_out)
            result["export"] = _export(job, examples, path, quant)
            for checkpoint in (files.checkpoint, *earlier):
                checkpoint.unlink(missing_ok=True)
        accelerator.wait_for_everyone()
    return result


def _task_to_load(model: AnyModel | Source, task: str | None) -> str | None:
    """Whoever names the task text means the language model in the file, whatever else the file is for."""
    means_text = task is not None and task_named(task) == LanguageModel.task
    return LanguageModel.task if means_text and not isinstance(model, Model) else None


def _training_device(model: AnyModel | Source, device: Device | None, packed: bool) -> torch.device | None:
    """None leaves the choice to accelerate."""
    if device is not None:
        device = parse_device(device)
        require(not device.index, "accelerate chooses the GPU; select one with CUDA_VISIBLE_DEVICES")
        return device
    if isinstance(model, Model):
        return model.device
    return torch.device("cpu") if packed else None


def _require_trainable(model: AnyModel, recipe: Recipe) -> None:
    is_wide = model.dtype == torch.float32
    require(is_wide, "load the model in float32 to train it; mixed_precision lowers the arithmetic")
    if recipe.method == "full":
        require(not model.packed, "packed weights cannot be trained; use lora or head, or leave out packed")


def _require_head(job: AnyTask, recipe: Recipe) -> None:
    if recipe.method == "head":
        advice = "use lora or full, or add --task decision or --task classification"
        require(job.head is not None, f"the method head is for decisions and classifiers; {advice}")


def _new_trainer(job: AnyTask, examples: Sequence[Example], recipe: Recipe, accelerator: Accelerator) -> Trainer:
    if recipe.method == "full":
        _require_room(job.model)
    weights = make_trainable(job, recipe)
    if recipe.method == "head":
        examples = job.with_states(examples)
    return Trainer(job, examples, weights, recipe, accelerator)


def _require_room(model: AnyModel) -> None:
    needed = COPIES_IN_FULL_TRAINING * sum(weight.nbytes for weight in model.module.parameters())
    free = free_memory(model.device)
    cause = f"full training needs {human_size(needed)} more memory, and {human_size(free)} are free"
    require(needed <= free, f"{cause}; use the method lora; {OVERRIDE_ADVICE}")


def _summary(trainer: Trainer, output: Path, log_file: Path) -> Figures:
    balance = trainer.epoch_balance_loss(trainer.epochs)
    return Figures(
        output=str(output),
        task=trainer.task.model.task,
        method=trainer.recipe.method,
        examples=len(trainer.examples),
        steps=trainer.steps,
        **trainer.task.asked(),
        resumed_at=trainer.resumed_at,
        first_epoch_loss=trainer.epoch_loss(1),
        last_epoch_loss=trainer.epoch_loss(trainer.epochs),
        **({} if balance is None else {"last_epoch_balance_loss": balance}),
        log_file=str(log_file),
    )


def _export(job: AnyTask, examples: Sequence[Example], path: Path, quant: str | None) -> Differences:
    """Writes the merged model, loads it again, and compares it with the trained one on some of the rows."""
    model = job.model
    probes = _probes(examples)
    before = [job.probabilities(example) for example in probes]

    metadata = model.metadata | {"name": path.resolve().name.removesuffix(".gguf")}
    additions = detach_adapters(model.module)
    save(model.module, model.tokenizer, metadata, path, quant, additions, model.other_keys)

    exported: AnyModel = load(path, model.device, packed=model.packed, context=chosen_context(model.config))
    after = map(training_task(exported).probabilities, probes)
    return differences(job, probes, before, after)


def _probes(examples: Sequence[Example]) -> list[Example]:
    """The shortest examples, since each scored token keeps a probability for the whole vocabulary."""
    probes = []
    tokens = 0
    for example in sorted(examples, key=lambda example: example.weight)[:PROBES]:
        if tokens < PROBE_TOKENS:
            probes.append(example)
            tokens += example.weight
    return probes
