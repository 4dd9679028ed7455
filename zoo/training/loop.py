"""The training loop. A step's rows and random numbers follow from the seed and its number, so a run can resume."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn

from refzoo.loaders.progress import progress
from refzoo.ops.errors import RefzooError

from ..batching import groups
from ..decision.branches import BATCH_TOKENS
from .base_task import AnyTask, Batch, Example
from .checkpoints import load_checkpoint, save_checkpoint
from .logs import LogLine, extend_log, start_log
from .methods import checkpointing, head_weights
from .processes import Accelerator
from .recipe import Recipe, schedule

SAVE_SECONDS = 60
WORK_PER_SAVE = 10  # After a slow save, training goes on for at least this many times as long.


class Objective(nn.Module):
    """The loss as a module's forward, which is what accelerate wraps."""

    def __init__(self, task: AnyTask) -> None:
        super().__init__()
        self.task = task
        self.module = task.model.module

    def forward(self, batch: Batch) -> Tensor:
        return self.task.loss(self.module, batch)


def _adamw(task: AnyTask, weights: Mapping[str, nn.Parameter], recipe: Recipe) -> torch.optim.AdamW:
    """Each group also holds its `peak` learning rate. Norms and biases do not decay."""
    in_head = head_weights(task)
    alike: dict[tuple[float | None, float], list[nn.Parameter]] = defaultdict(list)
    for weight in weights.values():
        peak = recipe.head_lr if weight in in_head else recipe.lr
        decay = recipe.weight_decay if weight.ndim > 1 else 0.0
        alike[peak, decay].append(weight)
    settings = [{"params": group, "peak": peak, "weight_decay": decay} for (peak, decay), group in alike.items()]
    return torch.optim.AdamW(settings)


class Trainer:
    def __init__(
        self,
        task: AnyTask,
        examples: Sequence[Example],
        weights: Mapping[str, nn.Parameter],
        recipe: Recipe,
        accelerator: Accelerator,
    ) -> None:
        self.task = task
        self.examples = examples
        self.weights = weights
        self.recipe = recipe
        self.accelerator = accelerator
        self.epochs = recipe.epochs or 1
        self.steps_per_epoch = math.ceil(len(examples) / recipe.batch_size)
        self.steps = self.steps_per_epoch * self.epochs
        self.log: list[LogLine] = []
        self.resumed_at = 0
        self.adamw = _adamw(task, weights, recipe)
        self.objective, self.optimizer = accelerator.prepare(Objective(task), self.adamw)
        self._epoch_order: list[Example] = []
        self._next_save = math.inf  # by `time.monotonic`

    def starts_like(self, checkpoint: Path) -> bool:
        """Whether the first step gives the loss that the run in `checkpoint` logged for it."""
        log = load_checkpoint(checkpoint, {}, self.adamw).get("log", list)
        self.objective.train()
        loss = self._accumulate_gradients(0)
        self.adamw.zero_grad()
        rounding = 1e-5 if self.recipe.mixed_precision in (None, "no") else 1e-3
        return bool(log) and math.isclose(loss, log[0]["loss"], rel_tol=rounding)

    def resume(self, checkpoint: Path) -> None:
        saved = load_checkpoint(checkpoint, self.weights, self.adamw)
        self.log = saved.get("log", list)
        self.resumed_at = len(self.log)
        if self.accelerator.scaler and "scaler" in saved:
            self.accelerator.scaler.load_state_dict(saved.get("scaler", dict))

    def run(self, checkpoint: Path, log_file: Path) -> None:
        """Takes the steps that are left."""
        is_main = self.accelerator.is_main_process
        if is_main:
            start_log(log_file, self.log)
        self._next_save = time.monotonic() + SAVE_SECONDS
        left = range(self.resumed_at, self.steps)
        hidden = {} if is_main else {"disable": True}  # disable=False would override TQDM_DISABLE.
        bar = progress("Training", "steps", left, total=self.steps, initial=self.resumed_at, **hidden)
        recomputing = checkpointing(self.task.model.module) if self.recipe.gradient_checkpointing else nullcontext()
        self.objective.train()
        with recomputing, bar:
            for step in bar:
                line = self._take_step(step, checkpoint)
                self.log.append(line)
                if is_main:
                    extend_log(log_file, line)
                bar.set_postfix(loss=f"{line['loss']:.4f}", refresh=False)
        self.objective.eval()
        # With this checkpoint, an export that fails loses no step.
        if is_main and all(weight.isfinite().all() for weight in self.weights.values()):
            self._save(checkpoint)

    def epoch_loss(self, epoch: int) -> float:
        return fmean(line["loss"] for line in self.log if line["epoch"] == epoch)

    def _take_step(self, step: int, checkpoint: Path) -> LogLine:
        loss = self._accumulate_gradients(step)
        norm = float(self.accelerator.clip_grad_norm_(self.weights.values(), self.recipe.max_grad_norm))
        # A scaler expects some gradients to overflow, and skips those updates itself.
        is_usable = math.isfinite(norm) or self.accelerator.scaler is not None
        if not (math.isfinite(loss) and is_usable):
            cause = f"the loss or its gradient is not finite at step {step + 1}"
            kept = f"the last good checkpoint is {checkpoint}" if checkpoint.exists() else "nothing was written"
            raise RefzooError(f"{cause}; {kept}. Try a lower learning rate")

        # The save comes before the update, since the finite loss has just shown these weights to be good.
        if self._is_save_due(step):
            self._save(checkpoint)
        for group in self.adamw.param_groups:
            group["lr"] = group["peak"] * schedule(step, self.steps)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return LogLine(
            step=step + 1,
            epoch=step // self.steps_per_epoch + 1,
            loss=loss,
            lr=self.adamw.param_groups[0]["lr"],
            grad_norm=norm if math.isfinite(norm) else None,
        )

    def _is_save_due(self, step: int) -> bool:
        if not self.accelerator.is_main_process or step == self.resumed_at:
            return False
        if self.recipe.save_every:
            return step % self.recipe.save_every == 0
        return step % self.steps_per_epoch == 0 or time.monotonic() > self._next_save

    def _save(self, checkpoint: Path) -> None:
        started = time.monotonic()
        scaler = self.accelerator.scaler
        so_far = {"log": self.log, "scaler": scaler.state_dict() if scaler else None}
        save_checkpoint(checkpoint, self.weights, self.adamw, so_far)
        finished = time.monotonic()
        self._next_save = finished + max(SAVE_SECONDS, WORK_PER_SAVE * (finished - started))

    def _accumulate_gradients(self, step: int) -> float:
        """Gives the step's mean loss. Its gradient is the same however the rows are spread over processes and parts."""
        accelerator = self.accelerator
        rows = self._rows(step)
        parts = self._own_parts(rows)
        torch.manual_seed(random.Random(f"{self.recipe.seed} {step} {accelerator.process_index}").getrandbits(63))
        mean = torch.zeros((), device=accelerator.device)
        for part in parts:
            # The processes exchange their gradients once, after the last part.
            with nullcontext() if part is parts[-1] else accelerator.no_sync(self.objective):
                loss = self.objective(self.task.batch(part or rows[:1]))
                share = loss * (_total_weight(part) / _total_weight(rows))
                # accelerate divides by the accumulation steps of its launcher, and averages over the processes.
                accelerator.backward(share * accelerator.num_processes * accelerator.gradient_accumulation_steps)
            mean += share.detach()
        return float(accelerator.reduce(mean, "sum"))

    def _rows(self, step: int) -> list[Example]:
        """The step's rows over all processes, the shortest first."""
        epoch, number = divmod(step, self.steps_per_epoch)
        if number == 0 or step == self.resumed_at:
            shuffler = random.Random(f"{self.recipe.seed} {epoch}")
            self._epoch_order = shuffler.sample(self.examples, len(self.examples))
        start = number * self.recipe.batch_size
        rows = self._epoch_order[start : start + self.recipe.batch_size]
        return sorted(rows, key=lambda row: row.size)

    def _own_parts(self, rows: Sequence[Example]) -> list[list[Example]]:
        """This process's rows, in parts that each run as one batch.

        A process with no row still has to join the exchange. It gets an empty part, and runs a row that weighs nothing.
        """
        own = rows[self.accelerator.process_index :: self.accelerator.num_processes]
        if not own:
            return [[]]
        most = math.ceil(len(own) / self.recipe.accumulation)
        return list(groups(own, lambda part: len(part) <= most and len(part) * part[-1].size <= BATCH_TOKENS))


def _total_weight(examples: Sequence[Example]) -> int:
    return sum(example.weight for example in examples)
