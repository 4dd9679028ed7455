"""The training loop. A step's rows and random numbers follow from the seed and its number, so a run can resume."""

import json
import math
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from refzoo.loaders.progress import progress
from refzoo.ops.errors import RefzooError, blame, require

from ..batching import groups
from ..decision.branches import BATCH_TOKENS
from .checkpoints import load_checkpoint, save_checkpoint
from .methods import checkpointing
from .recipe import Recipe, schedule
from .task import Batch, Task

SAVE_SECONDS = 60


@contextmanager
def accelerated(recipe: Recipe, device: str | None) -> Iterator[Any]:
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, is_initialized

    on_cpu = device == "cpu" or not torch.cuda.is_available()
    require(not on_cpu or recipe.mixed_precision != "fp16", "mixed precision in fp16 needs a GPU; use bf16")
    ours = not is_initialized()
    try:
        accelerator = Accelerator(cpu=on_cpu, mixed_precision=recipe.mixed_precision)
    except ValueError as error:
        raise RefzooError(f"accelerate cannot train with these settings: {error}") from None
    try:
        yield accelerator
    finally:
        if ours and accelerator.num_processes == 1:  # its state is global, and would bind the next run in a notebook
            AcceleratorState._reset_state(reset_partial_state=True)


class Objective(nn.Module):
    """The loss as a module's forward, which is what accelerate wraps."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task, self.module = task, task.model.module

    def forward(self, batch: Batch) -> Tensor:
        return self.task.loss(self.module, batch)


class Trainer:
    def __init__(
        self, task: Task, examples: Sequence[Any], weights: Mapping[str, nn.Parameter], recipe: Recipe, accelerator: Any
    ) -> None:
        self.task, self.examples, self.weights, self.recipe, self.accelerator = (
            task,
            examples,
            weights,
            recipe,
            accelerator,
        )
        self.per_epoch = math.ceil(len(examples) / recipe.batch_size)
        self.steps = self.per_epoch * (recipe.epochs or 1)
        self.log: list[dict[str, Any]] = []
        self.resumed_at = 0
        self._order: list[Any] = []  # of this epoch
        settings: dict[tuple[Any, float], list[nn.Parameter]] = {}
        for name, weight in weights.items():
            peak = recipe.head_lr if name.startswith("head.") else recipe.lr
            settings.setdefault((peak, recipe.weight_decay * (weight.ndim > 1)), []).append(weight)
        self.adamw = torch.optim.AdamW(
            [{"params": held, "peak": peak, "weight_decay": decay} for (peak, decay), held in settings.items()]
        )
        self.objective, self.optimizer = accelerator.prepare(Objective(task), self.adamw)

    def starts_like(self, checkpoint: Path) -> bool:
        """Whether the first step gives the loss that the run in `checkpoint` logged for it."""
        log = load_checkpoint(checkpoint, {}, self.adamw).get("log", list)
        self.objective.train()
        loss = self.gradients(0)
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
        main = self.accelerator.is_main_process
        scaler = self.accelerator.scaler
        self._write_log(log_file, self.log, "w")
        shown = {"total": self.steps, "initial": len(self.log)} | ({} if main else {"disable": True})
        bar = progress("Training", "steps", range(len(self.log), self.steps), **shown)
        next_save = time.monotonic() + SAVE_SECONDS
        self.objective.train()
        with checkpointing(self.task.model.module) if self.recipe.gradient_checkpointing else nullcontext(), bar:
            for step in bar:
                loss = self.gradients(step)
                norm = float(self.accelerator.clip_grad_norm_(self.weights.values(), self.recipe.max_grad_norm))
                if not math.isfinite(loss) or not (scaler or math.isfinite(norm)):  # a scaler skips such a step itself
                    kept = f"the last good checkpoint is {checkpoint}" if checkpoint.exists() else "nothing was written"
                    raise RefzooError(
                        f"the loss or its gradient is not finite at step {step + 1}; {kept}. Try a lower learning rate"
                    )
                # Saved here, before the update, since the finite loss has just shown these weights to be good.
                due = step % (self.recipe.save_every or self.per_epoch) == 0 or (
                    not self.recipe.save_every and time.monotonic() > next_save
                )
                if main and due and step > self.resumed_at:
                    started = time.monotonic()
                    self.save(checkpoint)
                    next_save = time.monotonic() + max(SAVE_SECONDS, 10 * (time.monotonic() - started))
                for group in self.adamw.param_groups:
                    group["lr"] = group["peak"] * schedule(step, self.steps)
                self.optimizer.step()
                self.optimizer.zero_grad()
                rate, norm_logged = self.adamw.param_groups[0]["lr"], norm if math.isfinite(norm) else None
                self.log.append(
                    {
                        "step": step + 1,
                        "epoch": step // self.per_epoch + 1,
                        "loss": loss,
                        "lr": rate,
                        "grad_norm": norm_logged,
                    }
                )
                self._write_log(log_file, self.log[-1:], "a")
                bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
        self.objective.eval()
        if main and all(weight.isfinite().all() for weight in self.weights.values()):
            self.save(checkpoint)  # so that an export that fails loses no step

    def save(self, checkpoint: Path) -> None:
        scaler = self.accelerator.scaler
        save_checkpoint(
            checkpoint, self.weights, self.adamw, {"log": self.log, "scaler": scaler and scaler.state_dict()}
        )

    def gradients(self, step: int) -> float:
        """Accumulates the gradient of the step's mean loss, however its rows are spread over processes and parts."""
        accelerator, (epoch, number) = self.accelerator, divmod(step, self.per_epoch)
        if number == 0 or step == self.resumed_at:
            self._order = random.Random(f"{self.recipe.seed} {epoch}").sample(self.examples, len(self.examples))
        rows = sorted(
            self._order[number * self.recipe.batch_size : (number + 1) * self.recipe.batch_size],
            key=lambda row: row.size,
        )
        mine, total = rows[accelerator.process_index :: accelerator.num_processes], sum(row.weight for row in rows)
        most = math.ceil(len(mine) / self.recipe.accumulation)
        parts = list(groups(mine, lambda part: len(part) <= most and len(part) * part[-1].size <= BATCH_TOKENS))
        torch.manual_seed(random.Random(f"{self.recipe.seed} {step} {accelerator.process_index}").getrandbits(63))
        mean = torch.zeros((), device=accelerator.device)
        for index, part in enumerate(parts or [[]]):  # a process with no row still has to join the exchange
            with accelerator.no_sync(self.objective) if index < len(parts) - 1 else nullcontext():
                share = self.objective(self.task.batch(part or rows[:1])) * (sum(row.weight for row in part) / total)
                # accelerate divides by the accumulation steps of its launcher, and averages over the processes.
                accelerator.backward(share * accelerator.num_processes * accelerator.gradient_accumulation_steps)
            mean += share.detach()
        return float(accelerator.reduce(mean, "sum"))

    def _write_log(self, path: Path, lines: Sequence[dict[str, Any]], mode: str) -> None:
        if self.accelerator.is_main_process:
            with blame(path), path.open(mode) as file:
                file.writelines(json.dumps(line) + "\n" for line in lines)
