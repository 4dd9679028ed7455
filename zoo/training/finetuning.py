"""Fine-tuning from end to end: check the rows, train, export, and check the export."""

import glob
import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from refzoo.loaders.memory import free_memory, human_size
from refzoo.loaders.saving import check_target, save
from refzoo.loaders.sources import Source
from refzoo.loaders.tokenizer import Tokenizer
from refzoo.ops.errors import blame, require

from ..extras import require_extra
from ..loading import Device, as_model, load, parse_device
from ..model import Model
from .calibration import fit_temperatures, held_out
from .data_files import Data
from .evaluation import Figures, differences
from .loop import Trainer, accelerated
from .methods import detach_adapters, make_trainable, with_new_head, working_copy
from .recipe import Recipe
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
        source = as_model(model, device=accelerator.device, packed=packed, tokenizer=tokenizer)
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
        checkpoint, log_file = _run_files(path, _fingerprint(trained, examples, recipe, brier, kl))

        _require_room(trained, recipe)
        weights = make_trainable(trained.module, recipe.method, job.frozen, recipe.rank, recipe.targets)
        trainer = Trainer(
            job, job.with_states(examples) if recipe.method == "head" else examples, weights, recipe, accelerator
        )
        trainer.run(checkpoint, log_file)
        trainer.adamw.state.clear()  # makes room to load the export
        epochs = [fmean(line["loss"] for line in trainer.log if line["epoch"] == epoch) for epoch in (1, recipe.epochs)]
        result = Figures(
            output=str(path), task=trained.task, method=recipe.method, examples=len(examples), steps=trainer.steps
        )
        result |= job.asked() | {
            "resumed_at": trainer.resumed_at,
            "first_epoch_loss": epochs[0],
            "last_epoch_loss": epochs[1],
            "log_file": str(log_file),
        }
        if accelerator.is_main_process:
            if calibration:
                result["temperatures"] = fit_temperatures(job, calibration)
            result["export"] = _export(job, examples, path, quant)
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


def _fingerprint(model: Model, examples: Sequence[Any], recipe: Recipe, *loss_weights: Any) -> str:
    """Tells a checkpoint of this very run from one of another model, other rows or other settings."""
    digest = hashlib.sha256(repr((recipe.result_settings(), model.config, loss_weights)).encode())
    for weight in model.module.parameters():
        digest.update(weight.detach().flatten()[:4096].cpu().numpy().tobytes())
    for example in examples:
        digest.update(repr(example.identity).encode())
    return digest.hexdigest()[:10]


def _run_files(output: Path, fingerprint: str) -> tuple[Path, Path]:
    """The checkpoint and the log, beside the output."""
    if output.name in ("", ".."):  # "." has no name to build on
        output = output.resolve()
    with blame(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    checkpoint = output.with_name(f"{output.name}.checkpoint-{fingerprint}.safetensors")
    for other in set(output.parent.glob(f"{glob.escape(output.name)}.checkpoint-*")) - {checkpoint}:
        warnings.warn(f"{other} is of a run with another model, data or settings; it is left as it is", stacklevel=3)
    return checkpoint, output.with_name(f"{output.name}.log.jsonl")


def _export(job: Any, examples: Sequence[Any], path: Path, quant: str | None) -> dict[str, Any]:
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
    )
    exported = training_task(load(path, model.device, packed=model.packed))
    return differences(job, probes, before, map(exported.probabilities, probes))
