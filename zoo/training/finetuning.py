"""Fine-tuning from end to end: check the rows, train, export, and check the export."""

import glob
import warnings
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.memory import free_memory, human_size
from refzoo.loaders.saving import check_target, save
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.ops.errors import blame, require

from ..arguments import plain
from ..extras import require_extra
from ..loading import Device, as_model, load, parse_device
from ..model import Model
from .calibration import fit_temperatures, held_out
from .data_files import Data
from .evaluation import differences
from .figures import Differences, Figures
from .loop import Trainer, accelerated
from .methods import detach_adapters, make_trainable, with_new_head, working_copy
from .recipe import Recipe
from .run_names import RunName, name_run
from .tasks import training_task

PROBES, PROBE_TOKENS = 16, 1024  # at most this many rows, and about this many scored tokens, check the export


def finetune(
    model: Model | Source,
    data: Data,
    output: Source,
    method: str = "lora",
    task: str | None = None,
    *,
    question: Any = None,
    brier: float | None = None,
    kl: float | None = None,
    calibration_data: Data | None = None,
    quant: str | None = None,
    device: Device | None = None,
    packed: bool = False,
    tokenizer: Source | Tokenizer | None = None,
    revision: str | None = None,
    **settings: Any,
) -> Figures:
    """Trains a copy of `model` and writes it to `output`. Called again after a kill, it resumes.

    `task="decision"` puts a new head on a language model. `settings` are the fields of `Recipe`, such as
    `epochs`, `lr`, `batch_size` and `seed`. The export is float32 unless `quant` asks for less.
    """
    require_extra("train", "fine-tuning")
    names = [setting.name for setting in fields(Recipe)]
    require(
        settings.keys() <= set(names),
        f"unknown setting {', '.join(settings.keys() - names)}; there are {', '.join(names)}",
    )
    recipe = Recipe(str(method).lower(), **{name: value for name, value in settings.items() if value is not None})
    require(
        device is None or not parse_device(device).index,
        "accelerate chooses the GPU; select one with CUDA_VISIBLE_DEVICES",
    )
    if device is None and (packed or isinstance(model, Model)):
        device = model.device if isinstance(model, Model) else "cpu"
    with (
        accelerated(recipe, None if device is None else parse_device(device).type) as accelerator,
        torch.random.fork_rng(),
    ):
        source = as_model(model, device=accelerator.device, packed=packed, tokenizer=tokenizer, revision=revision)
        torch.manual_seed(recipe.seed % 2**64)
        trained = _starting_point(source, task, recipe)
        path, _ = check_target(output, quant, trained.task)
        recipe, job = (
            recipe.completed(new_head=trained.task != source.task),
            training_task(trained, question=question, brier=brier, kl=kl),
        )
        examples = job.read(data)
        trained.metadata |= job.notes(examples)
        calibration = None if calibration_data is None else held_out(job, calibration_data)
        files = _run_files(
            path, name_run(trained, (example.identity for example in examples), recipe, plain(brier), plain(kl))
        )

        _require_room(trained, recipe)
        weights = make_trainable(trained.module, recipe.method, job.frozen, recipe.rank, recipe.targets)
        trainer = Trainer(
            job, job.with_states(examples) if recipe.method == "head" else examples, weights, recipe, accelerator
        )
        earlier = _own_checkpoints(files, trainer, trained.packed)
        if earlier:
            trainer.resume(earlier[0])
        trainer.run(files.checkpoint, files.log)
        trainer.adamw.state.clear()  # makes room to load the export
        epochs = [fmean(line["loss"] for line in trainer.log if line["epoch"] == epoch) for epoch in (1, recipe.epochs)]
        result = Figures(
            output=str(path), task=trained.task, method=recipe.method, examples=len(examples), steps=trainer.steps
        )
        result |= job.asked() | {
            "resumed_at": trainer.resumed_at,
            "first_epoch_loss": epochs[0],
            "last_epoch_loss": epochs[1],
            "log_file": str(files.log),
        }
        if accelerator.is_main_process:
            if calibration:
                result["temperatures"] = fit_temperatures(job, calibration)
            result["export"] = _export(job, examples, path, quant)
            for checkpoint in (files.checkpoint, *earlier):
                checkpoint.unlink(missing_ok=True)
        accelerator.wait_for_everyone()
    return result


def _starting_point(source: Model, task: str | None, recipe: Recipe) -> Any:
    task = {"chat": "text", "decisions": "decision"}.get(task := str(task or source.task).lower(), task)
    require(
        task == source.task or (task, source.task) == ("decision", "text"),
        f"{source.name} is a {source.task} model, and cannot be trained for the task {task}",
    )
    require(
        recipe.method != "head" or task == "decision",
        "the method head is for decisions; use lora or full, or add --task decision",
    )
    require(
        source.dtype == torch.float32, "load the model in float32 to train it; mixed_precision lowers the arithmetic"
    )
    require(
        recipe.method != "full" or not source.packed,
        "packed weights cannot be trained; use lora or head, or leave out packed",
    )
    model = working_copy(source)
    if task != source.task:
        return with_new_head(model)
    if task == "decision" and (model.config.score_bias or model.config.temperatures):
        warnings.warn("the score bias and temperatures were fitted to the old weights, and are dropped", stacklevel=3)
        model.module.config = replace(model.config, score_bias={}, temperatures={})
    return model


def _require_room(model: Model, recipe: Recipe) -> None:
    """Full training holds a copy of each weight, its gradient and two moments."""
    needed, free = 4 * sum(weight.nbytes for weight in model.module.parameters()), free_memory(model.device)
    cause = f"full training needs {human_size(needed)} more memory, and {human_size(free)} are free"
    require(recipe.method != "full" or needed <= free, f"{cause}; use the method lora")


class RunFiles(NamedTuple):
    """They lie beside the output."""

    checkpoint: Path
    short_named: Path  # the checkpoint as version 0.1 named it
    log: Path


def _run_files(output: Path, name: RunName) -> RunFiles:
    if output.name in ("", ".."):  # "." has no name to build on.
        output = output.resolve()
    with blame(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    return RunFiles(
        output.with_name(f"{output.name}.checkpoint-{name}.safetensors"),
        output.with_name(f"{output.name}.checkpoint-{name.short}.safetensors"),
        output.with_name(f"{output.name}.log.jsonl"),
    )


def _own_checkpoints(files: RunFiles, trainer: Trainer, packed: bool) -> list[Path]:
    """Those that this run has written before, the latest first. A warning names any other of the same output."""
    own = [files.checkpoint] if files.checkpoint.exists() else []
    # The short name does not cover packed weights, so there the first step's loss must show the base to be the same.
    if files.short_named.exists() and (not packed or trainer.starts_like(files.short_named)):
        own.append(files.short_named)
    output_name = files.log.name.removesuffix(".log.jsonl")
    for other in sorted(set(files.log.parent.glob(f"{glob.escape(output_name)}.checkpoint-*")) - set(own)):
        warnings.warn(f"{other} is of a run with another model, data or settings; it is left as it is", stacklevel=3)
    return own


def _export(job: Any, examples: Sequence[Any], path: Path, quant: str | None) -> Differences:
    """Writes the merged model, loads it again, and compares it with the trained one on some of the rows."""
    model, shortest = job.model, sorted(examples, key=lambda example: example.weight)[:PROBES]
    probes = [
        example for index, example in enumerate(shortest) if sum(e.weight for e in shortest[:index]) < PROBE_TOKENS
    ]
    before = [job.probabilities(example) for example in probes]
    save(
        model.module,
        model.tokenizer,
        model.metadata | {"name": path.resolve().name.removesuffix(".gguf")},
        path,
        quant,
        detach_adapters(model.module),
        model.other_keys,
    )
    exported = training_task(load(path, model.device, packed=model.packed))
    return differences(job, probes, before, map(exported.probabilities, probes))
