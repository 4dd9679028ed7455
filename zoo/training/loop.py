"""The training loop. A step's rows and random numbers follow from the seed and its number, so a run can resume."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn

from refzoo.loaders.plain_numbers import plain
from refzoo.loaders.progress import progress
from refzoo.ops.errors import RefzooError

from ..batching import groups
from ..decision.branches import BATCH_TOKENS
from .balance import trained_expert_weights
from .base_task import AnyTask, Batch, Example, Outcome
from .checkpoints import load_checkpoint, save_checkpoint
from .logs import LogLine, extend_log, start_log
from .methods import checkpointing, head_weights
from .processes import Accelerator, gathered
from .randomness import seed_generators
from .recipe import Recipe, schedule
from .validation import Validation, is_out_of_patience

SAVE_SECONDS = 60
WORK_PER_SAVE = 10  # After a slow save, training goes on for at least this many times as long.

Callback = Callable[[LogLine], object]  # It stops the run by returning True.


class StepLosses(NamedTuple):
    own: float
    balance: float | None  # before its coefficient


class Objective(nn.Module):
    """The loss as a module's forward, which is what accelerate wraps."""

    def __init__(self, task: AnyTask) -> None:
        super().__init__()
        self.task = task
        self.module = task.model.module

    def forward(self, batch: Batch) -> Outcome:
        return self.task.run(self.module, batch)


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
        validation: Validation | None = None,
    ) -> None:
        self.task = task
        self.examples = examples
        self.weights = weights
        self.recipe = recipe
        self.accelerator = accelerator
        self.validation = validation
        self.steps_per_epoch = math.ceil(len(examples) / recipe.batch_size)
        limits = (recipe.epochs and recipe.epochs * self.steps_per_epoch, recipe.max_steps)
        self.steps = min(filter(None, limits))
        self.mean_importance = _total_importance(examples) / _total_weight(examples)
        self.log: list[LogLine] = []
        self.resumed_at = 0
        self.adamw = _adamw(task, weights, recipe)
        self.local_objective = Objective(task)  # `prepare` lowers its precision in place, and wraps it for processes.
        moves = [accelerator.num_processes > 1] * 2  # In one process, the weights stay where they were loaded.
        self.objective, self.optimizer = accelerator.prepare(self.local_objective, self.adamw, device_placement=moves)
        self.devices = set(task.model.devices.values())
        self.expert_weights = trained_expert_weights(task.model.module)
        self._epoch_order: list[Example] = []
        self._next_save = math.inf  # by `time.monotonic`

    def starts_like(self, checkpoint: Path) -> bool:
        """Whether the first step gives the loss that the run in `checkpoint` logged for it."""
        log = load_checkpoint(checkpoint, {}, self.adamw).progress.get("log", list)
        self.objective.train()
        loss = self._accumulate_gradients(0).own
        self.adamw.zero_grad()
        rounding = 1e-5 if self.recipe.mixed_precision in (None, "no") else 1e-3
        return bool(log) and math.isclose(loss, log[0]["loss"], rel_tol=rounding)

    def resume(self, checkpoint: Path) -> None:
        saved, best = load_checkpoint(checkpoint, self.weights, self.adamw)
        if self.validation:
            self.validation.best_weights = best
        self.log = saved.get("log", list)
        self.resumed_at = len(self.log)
        if self.accelerator.scaler and "scaler" in saved:
            self.accelerator.scaler.load_state_dict(saved.get("scaler", dict))

    def run(self, checkpoint: Path, log_file: Path, callback: Callback | None = None) -> None:
        """Takes the steps that are left. With a validation, it ends with the best weights in the model."""
        is_main = self.accelerator.is_main_process
        if is_main:
            start_log(log_file, self.log)
        self._next_save = time.monotonic() + SAVE_SECONDS
        left = range(self.resumed_at, 0 if is_out_of_patience(self.log, self.recipe.patience) else self.steps)
        hidden = {} if is_main else {"disable": True}  # disable=False would override TQDM_DISABLE.
        bar = progress("Training", "steps", left, total=self.steps, initial=self.resumed_at, **hidden)
        recomputing = checkpointing(self.task.model.module) if self.recipe.gradient_checkpointing else nullcontext()
        self.objective.train()
        with recomputing, bar:
            for step in bar:
                line = self._take_step(step, checkpoint)
                self.log.append(line)
                stops = self._review(line, callback)
                if is_main:
                    extend_log(log_file, line)
                    figures = {name: value for name, value in line.items() if name != "step" and value is not None}
                    self.accelerator.log(figures, step=line["step"])
                bar.set_postfix(loss=f"{line['loss']:.4f}", refresh=False)
                if stops:
                    break
        self.objective.eval()
        # With this checkpoint, an export that fails loses no step.
        if is_main and all(weight.isfinite().all() for weight in self.weights.values()):
            self._save(checkpoint)
        if self.validation:
            for name, weight in self.weights.items():
                weight.data.copy_(self.validation.best_weights.pop(name))

    def _review(self, line: LogLine, callback: Callback | None) -> bool:
        """Validates the step if that is due, and shows it to the callback. Gives whether the run stops here."""
        every = self.recipe.eval_every or self.steps_per_epoch
        is_due = line["step"] % every == 0 or line["step"] == self.steps
        if is_due:
            self._validate()
        is_stopped = False
        if callback:
            answer = plain(callback(line.copy())) if self.accelerator.is_main_process else None
            is_stopped = any(gathered(answer is True))
        if is_stopped and not is_due:
            self._validate()
        return is_stopped or is_out_of_patience(self.log, self.recipe.patience)

    def _validate(self) -> None:
        if self.validation:
            self.objective.eval()
            self.validation.record(self.log, self.weights)
            self.objective.train()

    def epoch_loss(self, epoch: int) -> float:
        return fmean(line["loss"] for line in self.log if line["epoch"] == epoch)

    def epoch_balance_loss(self, epoch: int) -> float | None:
        logged = [line["balance_loss"] for line in self.log if line["epoch"] == epoch and "balance_loss" in line]
        return fmean(logged) if logged else None

    def _take_step(self, step: int, checkpoint: Path) -> LogLine:
        loss, balance = self._accumulate_gradients(step)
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
        line = LogLine(
            step=step + 1,
            epoch=step // self.steps_per_epoch + 1,
            loss=loss,
            lr=self.adamw.param_groups[0]["lr"],
            grad_norm=norm if math.isfinite(norm) else None,
        )
        if balance is not None:
            line["balance_loss"] = balance
        return line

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
        save_checkpoint(
            checkpoint, self.weights, self.adamw, so_far, self.validation.best_weights if self.validation else {}
        )
        finished = time.monotonic()
        self._next_save = finished + max(SAVE_SECONDS, WORK_PER_SAVE * (finished - started))

    def _accumulate_gradients(self, step: int) -> StepLosses:
        """The step's losses and gradient are the same however its rows are spread over processes and parts."""
        accelerator = self.accelerator
        rows = self._rows(step)
        parts = self._own_parts(rows)
        all_choices = self._count_choices(step, rows, parts)
        self._seed(step)
        own_terms = []
        balance_terms = []
        for part in parts:
            is_last = part is parts[-1]
            # The processes exchange their gradients once, after the last part.
            with nullcontext() if is_last else accelerator.no_sync(self.objective):
                own_loss, routing = self.objective(self.task.batch(part or rows[:1]))
                # The mean is that of all the data. A step's own would undo the weights where the step has one row.
                share = own_loss * (_total_importance(part) / (self.mean_importance * _total_weight(rows)))
                own_terms.append(share.detach())
                if routing is not None:
                    balance = routing.balance_loss(all_choices) * (1 if part else 0)
                    balance_terms.append(balance.detach())
                    share = share + self.task.balance_weight * balance
                if is_last and self.expert_weights:
                    share = share + _zero_from(self.expert_weights, share.device)
                # accelerate divides by the accumulation steps of its launcher, and averages over the processes.
                accelerator.backward(share * accelerator.num_processes * accelerator.gradient_accumulation_steps)
        own = float(self._summed(own_terms))
        return StepLosses(own, float(self._summed(balance_terms)) if balance_terms else None)

    @torch.no_grad()
    def _count_choices(self, step: int, rows: Sequence[Example], parts: Sequence[list[Example]]) -> Tensor | None:
        """[E]: how often the whole step chooses each expert. None where one batch is the whole step, or has no experts.

        Each part's balance loss depends on the choices of all the others, so they take a forward pass of their own.
        """
        is_spread = len(parts) > 1 or self.accelerator.num_processes > 1
        if not is_spread or not self.task.balance_weight:
            return None
        self._seed(step)  # Dropout must fall as it will in the pass that trains.
        counts = []
        for part in parts:
            _, routing = self.local_objective(self.task.batch(part or rows[:1]))
            if routing is None:
                return None
            counts.append(routing.choices * (1 if part else 0))
        return self._summed(counts)

    def _seed(self, step: int) -> None:
        drawn = random.Random(f"{self.recipe.seed} {step} {self.accelerator.process_index}")
        seed_generators(drawn.getrandbits(63), self.devices)

    def _summed(self, terms: Sequence[Tensor]) -> Tensor:
        """Over this process's parts, and then over the processes."""
        return self.accelerator.reduce(sum(terms[1:], terms[0]), "sum")

    def _rows(self, step: int) -> list[Example]:
        """The step's rows over all processes, the shortest first."""
        epoch, number = divmod(step, self.steps_per_epoch)
        if number == 0 or step == self.resumed_at:
            shuffler = random.Random(f"{self.recipe.seed} {epoch}")
            self._epoch_order = shuffler.sample(self.examples, len(self.examples))
        start = number * self.recipe.batch_size
        rows = self._epoch_order[start : start + self.recipe.batch_size]
        if self.recipe.shuffle_options:
            shuffler = random.Random(f"{self.recipe.seed} {step} options")
            rows = [self.task.shuffled(row, shuffler) for row in rows]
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


def _zero_from(weights: Sequence[nn.Parameter], device: torch.device) -> Tensor:
    """A term that gives each weight a gradient of zero.

    Without it, the processes would wait for the gradient of an expert that no token chose. And whether AdamW steps that
    expert would depend on the padding, which also chooses experts.
    """
    return torch.stack([weight.sum().to(device) for weight in weights]).sum() * 0


def _total_weight(examples: Sequence[Example]) -> int:
    return sum(example.weight for example in examples)


def _total_importance(examples: Sequence[Example]) -> float:
    return math.fsum(example.weight * example.importance for example in examples)
