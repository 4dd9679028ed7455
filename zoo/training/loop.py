"""The training loop: updates, validation, the log, and checkpoints to resume from."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from refzoo.evaluation.processes import gathered
from refzoo.loaders.containers.atomic import replacing_file
from refzoo.loaders.plain_numbers import plain
from refzoo.loaders.progress import progress
from refzoo.loaders.shards import own_values, whole
from refzoo.ops.errors import RefzooError, blame, require
from refzoo.tasks.base_task import AnyTask, Example, Loss
from refzoo.watching import checkpointing

from .checkpoints import (
    AFRESH,
    LogLine,
    RunFiles,
    Validated,
    as_text,
    load_checkpoint,
    read_progress,
    save_checkpoint,
    warn_of_other_runs,
)
from .gradients import Gradients, Objective
from .methods import Trainable, head_weights
from .optimizers import MakeOptimizer, group_settings, new_optimizer
from .recipe import Recipe, schedule
from .rounding import round_in_place, rounded_weights
from .sharding import Passes
from .validation import Validation, best_line, is_out_of_patience

if TYPE_CHECKING:  # accelerate is in the extra `train`.
    from accelerate import Accelerator

SAVE_SECONDS = 60
WORK_PER_SAVE = 10  # After a slow save, training goes on for at least this many times as long.

Callback = Callable[[LogLine], object]  # It stops the run by returning True.


class Functions(NamedTuple):
    """The user's own loss and optimiser."""

    loss: Loss | None = None
    optimizer: MakeOptimizer | None = None


class Trainer:
    def __init__(
        self,
        task: AnyTask,
        examples: Sequence[Example],
        trainable: Trainable,
        recipe: Recipe,
        accelerator: "Accelerator",
        validation: Validation | None,
        functions: Functions,
        passes: Passes,
    ) -> None:
        self.task = task
        self.examples = examples
        self.weights = weights = trainable.weights
        self.roundings = {weights[name]: own for name, own in trainable.roundings.items() if name in weights}
        self.recipe = recipe
        self.accelerator = accelerator
        self.validation = validation
        self.passes = passes
        self.saves = accelerator.is_main_process or passes.is_sharded  # The first needs the others' rows.
        self.log: list[LogLine] = []
        self.resumed_at = 0
        self.checkpoints_found: list[Path] = []
        self.local_optimizer = new_optimizer(trainable, head_weights(task), recipe, functions.optimizer)
        self.peaks = [float(group["lr"]) for group in self.local_optimizer.param_groups]
        # A run's name cannot hash a function. So a checkpoint records what the functions do, and a run checks that.
        groups = group_settings(self.local_optimizer) if functions.optimizer else None
        self.settings: dict[str, str] | None = {"optimizer": f"{type(self.local_optimizer).__name__} {groups}"}
        self.local_objective = Objective(task, functions.loss)
        self.objective, self.optimizer = self._prepared()
        self.gradients = Gradients(self.objective, self.local_objective, examples, recipe, accelerator, passes)
        self.steps_per_epoch = self.gradients.steps_per_epoch
        self.steps = recipe.total_steps(self.steps_per_epoch)
        self._next_save = math.inf  # by `time.monotonic`
        self._validate()  # This is step 0, which a run that resumes needs too.

    def _prepared(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        """accelerate lowers the objective's precision in place, and wraps it for processes unless FSDP has."""
        accelerator = self.accelerator
        if self.passes.is_sharded:
            objective = accelerator.prepare_model(self.local_objective, device_placement=False, evaluation_mode=True)
            return objective, self.local_optimizer
        moves = [accelerator.num_processes > 1] * 2  # In one process, the weights stay where they were loaded.
        objective, optimizer = accelerator.prepare(self.local_objective, self.local_optimizer, device_placement=moves)
        return objective, optimizer

    def _loss_at(self, step: int) -> float:
        """With the weights as they are now. Nothing is updated."""
        self.objective.train()
        with rounded_weights(self.roundings):
            loss, _ = self.gradients.accumulate(step)
        self.local_optimizer.zero_grad()
        return loss

    def _gives(self, step: int, loss: float) -> bool:
        rounding = 1e-5 if self.recipe.mixed_precision in (None, "no") else 1e-3
        return math.isclose(self._loss_at(step), loss, rel_tol=rounding)

    def _starts_like(self, checkpoint: Path) -> bool:
        """Whether the first step gives the loss that the run in `checkpoint` logged for it."""
        log = read_progress(checkpoint).get("log", list)
        return bool(log) and self._gives(0, log[0]["loss"])

    def resume(self, files: RunFiles) -> None:
        """Goes on from the latest checkpoint that this run wrote, if there is one."""
        self.checkpoints_found = [files.checkpoint] if files.checkpoint.exists() else []
        # The short name does not cover packed weights, so there the first step's loss must identify the base.
        if files.short_named.exists() and (not self.task.model.packed or self._starts_like(files.short_named)):
            self.checkpoints_found.append(files.short_named)
        warn_of_other_runs(files.output, self.checkpoints_found)
        if not self.checkpoints_found:
            return
        checkpoint = self.checkpoints_found[0]
        saved = read_progress(checkpoint)
        if "settings" not in saved:
            self.settings = None  # The run stays that of a release.
        require(saved.values.get("settings") == self.settings, f"{checkpoint} {AFRESH}: it is of another optimizer")
        best = load_checkpoint(checkpoint, self.weights, self.local_optimizer)
        self.log = saved.get("log", list)
        if self.validation:
            self.log[0].setdefault("start", self.validation.start)  # A checkpoint of format 1 has no step 0.
            if best_line(self.log)["step"] > 0:
                self.validation.best_weights = best
        self.resumed_at = len(self.log)
        if "next_loss" in saved:
            is_same = self._gives(self.resumed_at, saved.get("next_loss", float))
            require(is_same, f"{checkpoint} {AFRESH}: it is of another loss")
        if self.accelerator.scaler and "scaler" in saved:
            self.accelerator.scaler.load_state_dict(saved.get("scaler", dict))

    def run(self, files: RunFiles, callback: Callback | None = None) -> None:
        """Takes the steps that are left. With a validation, it ends with the best weights in the model."""
        if self.accelerator.project_dir:
            # TensorBoard takes only numbers and strings as settings.
            settings = {
                name: value if isinstance(value, int | float) else str(value)
                for name, value in self.recipe.recorded().items()
            }
            with blame(self.accelerator.project_dir):
                self.accelerator.init_trackers(files.output.name, settings)
        is_main = self.accelerator.is_main_process
        if is_main:
            with replacing_file(files.log) as file:
                file.write_text(as_text(self.log))
        self._next_save = time.monotonic() + SAVE_SECONDS
        left = range(self.resumed_at, self.steps)
        if is_out_of_patience(self.log, self.recipe.patience):
            left = range(0)
        hidden = {} if is_main else {"disable": True}  # disable=False would override TQDM_DISABLE.
        bar = progress("Training", "steps", left, total=self.steps, initial=self.resumed_at, **hidden)
        recomputing = checkpointing(self.task.model.module) if self.recipe.gradient_checkpointing else nullcontext()
        self.objective.train()
        with recomputing, bar:
            for step in bar:
                line = self._take_step(step, files.checkpoint)
                if self.validation and step == 0:
                    line["start"] = self.validation.start
                    self._track(line["start"])
                self.log.append(line)
                stops = self._review(line, callback)
                if is_main:
                    with blame(files.log), files.log.open("a") as opened:
                        opened.write(as_text([line]))
                    self._track(line)
                bar.set_postfix(loss=f"{line['loss']:.4f}", refresh=False)
                if stops:
                    break
            next_loss = self._loss_at(len(self.log)) if self.local_objective.loss else None
        self.objective.eval()
        # With this checkpoint, an export that fails loses no step.
        is_finite = all(own_values(weight).isfinite().all() for weight in self.weights.values())
        if all(gathered(is_finite)) and self.saves:
            self._save(files.checkpoint, next_loss)
        self.local_optimizer.state.clear()  # This makes room to load the export.
        if self.validation:
            for name, weight in self.weights.items():
                weight.data.copy_(self.validation.best_weights.pop(name))
        round_in_place(self.roundings)

    def _track(self, line: Validated) -> None:
        figures = {name: value for name, value in line.items() if name != "step" and isinstance(value, int | float)}
        self.accelerator.log(figures, step=line["step"])

    def _review(self, line: LogLine, callback: Callback | None) -> bool:
        """Validates the step if that is due, and shows it to the callback. Gives whether the run stops here."""
        every = self.recipe.eval_every or self.steps_per_epoch
        is_due = line["step"] % every == 0 or line["step"] == self.steps
        if is_due:
            self._validate()
        is_stopped = False
        if callback:
            answer = plain(callback(copy.deepcopy(line))) if self.accelerator.is_main_process else None
            is_stopped = any(gathered(answer is True))
        if is_stopped and not is_due:
            self._validate()
        return is_stopped or is_out_of_patience(self.log, self.recipe.patience)

    def _validate(self) -> None:
        if self.validation:
            self.objective.eval()
            with rounded_weights(self.roundings):
                self.validation.measure(self.log)
            self.validation.keep_if_best(self.log, self.weights)
            self.objective.train()

    def _take_step(self, step: int, checkpoint: Path) -> LogLine:
        with rounded_weights(self.roundings):
            loss, balance = self.gradients.accumulate(step)
        norm = float(whole(self.accelerator.clip_grad_norm_(self.weights.values(), self.recipe.max_grad_norm)))
        # A scaler expects some gradients to overflow, and skips those updates itself.
        is_usable = math.isfinite(norm) or self.accelerator.scaler is not None
        if not (math.isfinite(loss) and is_usable):
            cause = f"the loss or its gradient is not finite at step {step + 1}"
            kept = f"the last good checkpoint is {checkpoint}" if checkpoint.exists() else "nothing was written"
            raise RefzooError(f"{cause}; {kept}. Try a lower learning rate")

        # The save comes before the update, since the finite loss has just shown these weights to be good.
        every = self.recipe.save_every
        is_late = not every and gathered(time.monotonic() > self._next_save)[0]  # The first process's clock decides.
        is_due = is_late or step % (every or self.steps_per_epoch) == 0
        if is_due and step > self.resumed_at and self.saves:
            self._save(checkpoint, loss if self.local_objective.loss else None)
        for group, peak in zip(self.local_optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * schedule(step, self.steps)
        self.passes.step(self.optimizer)
        self.optimizer.zero_grad()
        line = LogLine(
            step=step + 1,
            epoch=step // self.steps_per_epoch + 1,
            loss=loss,
            lr=self.local_optimizer.param_groups[0]["lr"],
            grad_norm=norm if math.isfinite(norm) else None,
        )
        if balance is not None:
            line["balance_loss"] = balance
        return line

    def _save(self, checkpoint: Path, next_loss: float | None) -> None:
        started = time.monotonic()
        scaler = self.accelerator.scaler
        so_far = {
            "log": self.log,
            "scaler": scaler.state_dict() if scaler else None,
            "settings": self.settings,
            "next_loss": next_loss,
        }
        best = self.validation.best_weights if self.validation else {}
        save_checkpoint(checkpoint, self.weights, self.local_optimizer, so_far, best)
        finished = time.monotonic()
        self._next_save = finished + max(SAVE_SECONDS, WORK_PER_SAVE * (finished - started))
