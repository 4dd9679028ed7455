"""The settings of a training run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, TypedDict, cast

from refzoo.loaders.plain_numbers import plain
from refzoo.ops.errors import require

from ..arguments import require_count, require_number
from ..hooks import Patterns, flattened
from .base_task import ClassWeights


class MethodDefaults(NamedTuple):
    epochs: int
    shuffled_epochs: int  # A backbone takes longer to learn to read the options than to learn their places.
    lr: float


# These suit a few hundred rows.
DEFAULTS = {
    "head": MethodDefaults(30, 30, 1e-3),
    "lora": MethodDefaults(3, 6, 2e-4),
    "full": MethodDefaults(3, 6, 2e-5),
}
NEW_HEAD_LR = 1e-3
TRAINED_HEAD_LR = 1e-4
LARGEST_RATE = 1e30
WARM_UP = 0.05  # a share of the steps
FINAL_SHARE = 0.1  # of the peak learning rate

# A checkpoint's name hashes these settings in this order. A change here would orphan every user's checkpoint.
ALWAYS_HASHED = (
    "method",
    "epochs",
    "lr",
    "head_lr",
    "batch_size",
    "seed",
    "rank",
    "targets",
    "weight_decay",
    "max_grad_norm",
    "mixed_precision",
)
NEVER_HASHED = ("accumulation", "gradient_checkpointing", "save_every")


class TrainingSettings(TypedDict, total=False):
    """The fields of `Recipe`, as `finetune` takes them."""

    epochs: int | None
    lr: float | None
    head_lr: float | None
    batch_size: int
    seed: int
    rank: int
    targets: Patterns | None
    weight_decay: float
    max_grad_norm: float
    mixed_precision: str | None
    accumulation: int
    gradient_checkpointing: bool
    save_every: int | None
    max_steps: int | None
    eval_every: int | None
    patience: int | None
    shuffle_options: bool
    alpha: float | None
    dropout: float
    class_weights: ClassWeights | None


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
    weight_decay: float = 0.01
    max_grad_norm: float = 1.0
    mixed_precision: str | None = None  # "bf16" or "fp16"
    accumulation: int = 1  # the least number of parts that a process runs its rows in; long rows make more
    gradient_checkpointing: bool = False
    save_every: int | None = None  # steps; by default after each epoch, and about once a minute
    max_steps: int | None = None  # Without `epochs`, the run takes this many.
    eval_every: int | None = None  # steps between validations; by default an epoch's
    patience: int | None = None  # The run stops after this many validations with no new best.
    shuffle_options: bool = False  # Each step lists a choice's options in a new order.
    alpha: float | None = None  # of LoRA; by default twice the rank
    dropout: float = 0.0  # of LoRA
    class_weights: ClassWeights | None = None

    def __post_init__(self) -> None:
        require(self.method in DEFAULTS, f"the method must be head, lora or full, not {self.method!r}")
        require(self.mixed_precision in (None, "no", "bf16", "fp16"), "mixed_precision must be no, bf16 or fp16")
        for name, value in list(vars(self).items()):
            if value is not None:
                object.__setattr__(self, name, _checked(name, value))
        has_lora_settings = self.alpha is not None or self.dropout
        require(self.method == "lora" or not has_lora_settings, "alpha and dropout are for the method lora")

    @property
    def lora_alpha(self) -> float:
        return self.alpha or 2 * self.rank

    @property
    def packages(self) -> list[str]:
        """Those of the extra `train` that the run uses."""
        return ["accelerate", "peft"] if self.method == "lora" else ["accelerate"]

    def completed(self, new_head: bool) -> "Recipe":
        """With the method's own epochs and learning rates where none were given."""
        defaults = DEFAULTS[self.method]
        usual_head_lr = NEW_HEAD_LR if new_head else TRAINED_HEAD_LR
        if self.method == "head":
            lr = self.lr or self.head_lr or usual_head_lr
            head_lr = lr
        else:
            lr = self.lr or defaults.lr
            head_lr = self.head_lr or max(lr, usual_head_lr)
        usual_epochs = defaults.shuffled_epochs if self.shuffle_options else defaults.epochs
        epochs = self.epochs or (None if self.max_steps else usual_epochs)
        return replace(self, epochs=epochs, lr=lr, head_lr=head_lr)

    def result_settings(self) -> dict[str, object]:
        """Those that decide the trained weights. The others may change when a run resumes.

        A field that is in neither list counts only away from its default, so that adding one renames no checkpoint.
        """
        values = vars(self)
        settings = {name: values[name] for name in ALWAYS_HASHED}
        for field in fields(self):
            is_listed = field.name in ALWAYS_HASHED or field.name in NEVER_HASHED
            if not is_listed and values[field.name] != field.default:
                settings[field.name] = values[field.name]
        return settings

    def recorded(self) -> dict[str, object]:
        """As JSON. Given to `finetune` as keywords, they repeat the run."""
        settings = {name: value for name, value in vars(self).items() if name not in NEVER_HASHED}
        settings["targets"] = flattened([self.targets]) if self.targets else None
        settings["alpha"] = self.lora_alpha if self.method == "lora" else None
        return settings


def parse_recipe(method: str, settings: TrainingSettings) -> Recipe:
    """A setting that is None keeps its default."""
    known = [field.name for field in fields(Recipe)]
    unknown = [name for name in settings if name not in known]
    require(not unknown, f"unknown setting {', '.join(unknown)}; there are {', '.join(known)}")
    given = {name: value for name, value in settings.items() if value is not None}
    return Recipe(str(method).lower(), **cast(TrainingSettings, given))


def _checked(name: str, value: object) -> object:
    """A setting that is a number comes back as Python's own."""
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
