"""A step's gradients. Its examples and random numbers depend only on the seed and the step, so a run can resume."""

import math
import random
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from refzoo.batching import sorted_batches
from refzoo.ops.errors import require
from refzoo.tasks.base_task import AnyTask, Batch, Example, Loss, Outcome
from refzoo.tasks.losses import trained_expert_weights

from .methods import zero_from
from .recipe import Recipe
from .sharding import Passes
from .validation import total_terms

if TYPE_CHECKING:  # accelerate is in the extra `train`.
    from accelerate import Accelerator

BATCH_TOKENS = 2048  # in one forward pass, with the padding


class Objective(nn.Module):
    """The loss as a module's forward, which is what accelerate wraps."""

    def __init__(self, task: AnyTask, loss: Loss | None) -> None:
        super().__init__()
        self.task = task
        self.module = task.model.module
        self.loss = partial(_checked_loss, loss) if loss else None

    def forward(self, batch: Batch) -> Outcome:
        return self.task.run(self.module, batch, self.loss)


def _checked_loss(loss: Loss, module: nn.Module, batch: Batch) -> Tensor:
    value = loss(module, batch)
    require(
        isinstance(value, Tensor) and value.numel() == 1, "loss must give a tensor with one value, the batch's mean"
    )
    cause = "the loss has no gradient; compute it with the module that it is given, which is a copy of the model's"
    require(value.requires_grad or not torch.is_grad_enabled(), cause)
    return value.sum()


class Gradients:
    """Spreads a step's examples over processes and passes. `objective` is `local_objective` as accelerate wraps it."""

    def __init__(
        self,
        objective: nn.Module,
        local_objective: Objective,
        examples: Sequence[Example],
        recipe: Recipe,
        accelerator: "Accelerator",
        passes: Passes,
    ) -> None:
        self.objective = objective
        self.local_objective = local_objective
        self.task = task = local_objective.task
        self.examples = examples
        self.recipe = recipe
        self.accelerator = accelerator
        self.passes = passes
        self.steps_per_epoch = math.ceil(len(examples) / recipe.batch_size)
        self.mean_importance = _total_importance(examples) / total_terms(examples)
        self.devices = set(task.model.devices.values())
        self.expert_weights = [] if passes.is_sharded else trained_expert_weights(task.model.module)
        self._epoch = -1
        self._epoch_order: list[Example] = []

    def accumulate(self, step: int) -> tuple[float, float | None]:
        """Gives the task's own loss and any balance loss. Neither depends on how the step's examples are spread."""
        accelerator = self.accelerator
        examples = self._step_examples(step)
        parts = self.passes.evened(self._own_parts(examples))
        all_choices = self._count_choices(step, examples, parts)
        self._seed(step)
        own_terms = []
        balance_terms = []
        for part in parts:
            is_last = part is parts[-1]
            # Unless they are sharded, the processes exchange their gradients once, after the last part.
            with nullcontext() if is_last else accelerator.no_sync(self.objective):
                own_loss, routing = self.passes.run(self.objective, self.task.batch(part or examples[:1]))
                # This divides by the whole data's mean importance. In a step of one example, its own would cancel it.
                share = own_loss * (_total_importance(part) / (self.mean_importance * total_terms(examples)))
                own_terms.append(share.detach())
                if routing is not None:
                    balance = routing.balance_loss(all_choices) * (1 if part else 0)
                    balance_terms.append(balance.detach())
                    share = share + self.task.balance_weight * balance
                if is_last and self.expert_weights:
                    share = share + zero_from(self.expert_weights, share.device)
                # accelerate divides by the accumulation steps of its launcher, and averages over the processes.
                accelerator.backward(share * accelerator.num_processes * accelerator.gradient_accumulation_steps)
        own = float(self._summed(own_terms))
        return own, float(self._summed(balance_terms)) if balance_terms else None

    @torch.no_grad()
    def _count_choices(self, step: int, examples: Sequence[Example], parts: Sequence[list[Example]]) -> Tensor | None:
        """[E]: how often the whole step chooses each expert. None where one batch is the whole step, or has no experts.

        Each part's balance loss depends on the choices of all the others, so they take a forward pass of their own.
        """
        is_spread = len(parts) > 1 or self.accelerator.num_processes > 1
        if not is_spread or not self.task.balance_weight:
            return None
        self._seed(step)  # Dropout must drop the same values as in the pass that trains.
        counts = []
        for part in parts:
            _, routing = self.passes.run(self.local_objective, self.task.batch(part or examples[:1]))
            if routing is None:
                return None
            counts.append(routing.choices * (1 if part else 0))
        return self._summed(counts)

    def _seed(self, step: int) -> None:
        drawn = random.Random(f"{self.recipe.seed} {step} {self.accelerator.process_index}")
        seed_generators(drawn.getrandbits(63), self.devices)

    def _summed(self, terms: Sequence[Tensor]) -> Tensor:
        """Over this process's parts, and then over the processes."""
        total: Tensor = self.accelerator.reduce(sum(terms[1:], terms[0]), "sum")
        return total

    def _step_examples(self, step: int) -> list[Example]:
        """The step's examples over all processes, the shortest first."""
        epoch, number = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            shuffler = random.Random(f"{self.recipe.seed} {epoch}")
            self._epoch_order = shuffler.sample(self.examples, len(self.examples))
        start = number * self.recipe.batch_size
        examples = self._epoch_order[start : start + self.recipe.batch_size]
        if self.recipe.shuffle_options:
            shuffler = random.Random(f"{self.recipe.seed} {step} options")
            examples = [self.task.shuffled(example, shuffler) for example in examples]
        return sorted(examples, key=lambda example: example.size)

    def _own_parts(self, examples: Sequence[Example]) -> list[list[Example]]:
        """This process's examples, in parts that each run as one batch.

        A process with none must still exchange gradients. It gets an empty part, and runs an example at weight 0.
        """
        own = examples[self.accelerator.process_index :: self.accelerator.num_processes]
        if not own:
            return [[]]
        most = math.ceil(len(own) / self.recipe.accumulation)
        parts = sorted_batches([example.size for example in own], most, BATCH_TOKENS, keeps_order=True)
        return [[own[index] for index in part] for part in parts]


def _total_importance(examples: Sequence[Example]) -> float:
    return math.fsum(example.loss_terms * example.importance for example in examples)


def own_random_numbers(devices: Iterable[torch.device]) -> AbstractContextManager[None]:
    """After the block, the caller's generators go on from where they were."""
    return torch.random.fork_rng(devices=_gpu_numbers(devices))


def seed_generators(seed: int, devices: Iterable[torch.device]) -> None:
    """`torch.manual_seed` would seed every GPU, also those that the run does not restore."""
    torch.default_generator.manual_seed(seed)
    for number in _gpu_numbers(devices):
        torch.cuda.default_generators[number].manual_seed(seed)


def _gpu_numbers(devices: Iterable[torch.device]) -> list[int]:
    return sorted({device.index for device in devices if device.type == "cuda"})
