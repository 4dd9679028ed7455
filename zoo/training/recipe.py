"""The settings of a training run."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from refzoo.arguments import require_count, require_number
from refzoo.loaders.plain_numbers import plain
from refzoo.ops.errors import require
from refzoo.patterns import Patterns, flattened
from refzoo.tasks.base_task import ClassWeights

# The defaults suit a few hundred rows.
BACKBONE_LR = {"lora": 2e-4, "full": 2e-5}
# Through blocks, the rate rises by this share of the grid's step, since an update must cross steps to count.
LR_PER_STEP = {"lora": 0.008, "full": 0.004}
BACKBONE_EPOCHS = 3
HEAD_EPOCHS = 30
NEW_HEAD_LR = 1e-3
TRAINED_HEAD_LR = 1e-4
LARGEST_RATE = 1e30
WARM_UP = 0.05  # a share of the steps
FINAL_SHARE = 0.1  # of the peak learning rate

# A checkpoint's name hashes the settings. A change here, or among the first fields, would orphan users' checkpoints.
ALWAYS_HASHED = 11  # the fields up to mixed_precision
NEVER_HASHED = ("accumulation", "gradient_checkpointing", "save_every")


@dataclass(frozen=True)
class Recipe:
    method: str = "lora"
    epochs: int | None = None
    lr: float | None = None
    head_lr: float | None = None  # of a head that is trained along with its backbone
    batch_size: int = 8  # rows in one step, over all processes
    seed: int = 0
    rank: int = 16
    targets: Patterns | None = None  # of LoRA; by default every linear layer in the blocks
    weight_decay: float | None = 0.01  # This and the rates are None where they are left to the user's optimiser.
    max_grad_norm: float = 1.0
    mixed_precision: str | None = None  # "bf16" or "fp16"
    accumulation: int = 1  # the least number of parts that a process runs its rows in; long rows make more
    gradient_checkpointing: bool = False
    save_every: int | None = None  # steps; by default after each epoch, and about once a minute
    max_steps: int | None = None  # Without `epochs`, the run takes this many.
    eval_every: int | None = None  # steps between validations; by default an epoch's
    patience: int | None = None  # The run stops after this many validations with no new best.
    shuffle_options: bool = False  # Each step lists a question's options in a new order.
    alpha: float | None = None  # of LoRA; by default twice the rank
    dropout: float = 0.0  # of LoRA
    class_weights: ClassWeights | None = None
    quant: str | None = None  # the block type that the forward pass sees the weights in

    def __post_init__(self) -> None:
        require(self.method in ("head", "lora", "full"), f"the method must be head, lora or full, not {self.method!r}")
        require(self.mixed_precision in (None, "no", "bf16", "fp16"), "mixed_precision must be no, bf16 or fp16")
        for name, value in list(vars(self).items()):
            if value is not None:
                object.__setattr__(self, name, _checked(name, value))
        has_lora_settings = self.alpha is not None or self.dropout or self.targets
        require(self.method == "lora" or not has_lora_settings, "alpha, dropout and targets are for the method lora")
        has_two_rates = self.lr and self.head_lr and self.lr != self.head_lr
        require(self.method != "head" or not has_two_rates, "the method head has one learning rate; give lr or head_lr")

    @property
    def lora_alpha(self) -> float:
        return self.alpha or 2 * self.rank

    def completed(self, new_head: bool, grid_step: float = 0.0) -> "Recipe":
        """With the method's own epochs and learning rates where none were given."""
        usual_head_lr = NEW_HEAD_LR if new_head else TRAINED_HEAD_LR
        if self.method == "head":
            lr = self.lr or self.head_lr or usual_head_lr
            head_lr = lr
            usual_epochs = HEAD_EPOCHS
        else:
            usual_lr = BACKBONE_LR[self.method] + LR_PER_STEP[self.method] * grid_step
            lr = self.lr or float(f"{usual_lr:.2g}")
            head_lr = self.head_lr or max(lr, usual_head_lr)
            # A backbone takes longer to learn to read the options than to learn their places.
            usual_epochs = 2 * BACKBONE_EPOCHS if self.shuffle_options else BACKBONE_EPOCHS
        epochs = self.epochs or (None if self.max_steps else usual_epochs)
        return replace(self, epochs=epochs, lr=lr, head_lr=head_lr)

    def left_to_optimizer(self, stated: Collection[str]) -> "Recipe":
        """A rate or a decay that the user did not give to `finetune` is that of their own optimiser."""
        lr = self.lr if "lr" in stated else None
        head_lr = self.head_lr if "head_lr" in stated else lr
        weight_decay = self.weight_decay if "weight_decay" in stated else None
        return replace(self, lr=lr, head_lr=head_lr, weight_decay=weight_decay)

    def total_steps(self, steps_per_epoch: int) -> int:
        """A completed recipe has `epochs`, `max_steps` or both, and the first limit to be reached ends the run."""
        limits = []
        if self.epochs:
            limits.append(self.epochs * steps_per_epoch)
        if self.max_steps:
            limits.append(self.max_steps)
        return min(limits)

    def result_settings(self) -> dict[str, object]:
        """The settings that affect the trained weights. The others may change when a run resumes.

        A later field counts only if it is not at its default, so that adding one renames no checkpoint.
        """
        settings = {}
        for place, field in enumerate(fields(self)):
            value = vars(self)[field.name]
            if place < ALWAYS_HASHED or (field.name not in NEVER_HASHED and value != field.default):
                settings[field.name] = value
        return settings

    def recorded(self) -> dict[str, object]:
        """As JSON. Given to `finetune` as keywords, they repeat the run."""
        settings = {name: value for name, value in vars(self).items() if name not in NEVER_HASHED}
        settings["targets"] = flattened([self.targets]) if self.targets else None
        settings["alpha"] = self.lora_alpha if self.method == "lora" else None
        if not self.quant:
            del settings["quant"]  # The caller is then free to give one.
        return settings


def parse_recipe(method: str, settings: Mapping[str, Any]) -> Recipe:
    """A setting that is None keeps its default."""
    known = [field.name for field in fields(Recipe)]
    unknown = [name for name in settings if name not in known]
    require(not unknown, f"unknown setting {', '.join(unknown)}; there are {', '.join(known)}")
    given = {name: value for name, value in settings.items() if value is not None}
    return Recipe(str(method).lower(), **given)


def _checked(name: str, value: object) -> object:
    """A NumPy or tensor number comes back as a Python number."""
    if name in ("epochs", "batch_size", "rank", "accumulation", "save_every", "max_steps", "eval_every", "patience"):
        return require_count(name, value)
    if name == "seed":
        return require_count(name, value, least=0)
    if name in ("lr", "head_lr", "max_grad_norm", "alpha"):
        return require_number(name, value, most=LARGEST_RATE)
    if name == "weight_decay":
        return require_number(name, value, allow_zero=True, most=LARGEST_RATE)
    if name == "dropout":
        require(require_number(name, value, allow_zero=True) < 1, f"dropout must be under 1, not {value!r}")
        return plain(value)
    if name == "shuffle_options":
        require(plain(value) in (False, True), f"shuffle_options must be True or False, not {value!r}")
        return bool(value)
    if name == "class_weights" and isinstance(value, Mapping):
        return {str(plain(label)): plain(weight) for label, weight in value.items()}
    if name == "class_weights":
        is_balanced = isinstance(value, str) and value == "balanced"
        require(is_balanced, f"class_weights must be 'balanced' or map labels to weights, not {value!r}")
    return value


def schedule(step: int, steps: int) -> float:
    """The share of the learning rate: a linear warm-up, then a cosine down to FINAL_SHARE."""
    warm = math.ceil(WARM_UP * steps)
    if step < warm:
        return (step + 1) / warm
    angle = math.pi * (step + 1 - warm) / (steps - warm)
    return FINAL_SHARE + (1 - FINAL_SHARE) * (1 + math.cos(angle)) / 2
