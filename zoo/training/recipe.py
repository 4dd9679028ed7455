"""The settings of a training run."""

import math
from dataclasses import dataclass, replace
from numbers import Real

from refzoo.ops.errors import require

from ..decoding import require_count
from ..hooks import Patterns

# Epochs and learning rate by method, for a few hundred rows.
DEFAULTS = {"head": (30, 1e-3), "lora": (3, 2e-4), "full": (3, 2e-5)}
NEW_HEAD_LR, TRAINED_HEAD_LR = 1e-3, 1e-4
WARM_UP, FINAL_SHARE = 0.05, 0.1


@dataclass(frozen=True)
class Recipe:
    method: str = "lora"
    epochs: int | None = None
    lr: float | None = None
    head_lr: float | None = None  # of a decision head that is trained along with its backbone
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

    def __post_init__(self) -> None:
        require(self.method in DEFAULTS, f"the method must be head, lora or full, not {self.method!r}")
        require(self.mixed_precision in (None, "no", "bf16", "fp16"), "mixed_precision must be no, bf16 or fp16")
        for name, value in vars(self).items():
            if value is not None and name in ("epochs", "batch_size", "rank", "accumulation", "save_every", "seed"):
                require_count(name, value, least=int(name != "seed"))
            if value is not None and name in ("lr", "head_lr", "max_grad_norm", "weight_decay"):
                sound = isinstance(value, Real) and 0 <= float(value) < 1e30 and (value or name == "weight_decay")
                require(sound, f"{name} must be a positive number, not {value!r}")

    def completed(self, new_head: bool) -> "Recipe":
        epochs, lr = DEFAULTS[self.method]
        head_lr = NEW_HEAD_LR if new_head else TRAINED_HEAD_LR
        lr = self.lr or (self.head_lr or head_lr if self.method == "head" else lr)
        head_lr = lr if self.method == "head" else self.head_lr or max(lr, head_lr)
        return replace(self, epochs=self.epochs or epochs, lr=lr, head_lr=head_lr)

    def result_settings(self) -> dict[str, object]:
        """Those that decide the trained weights. The others may change when a run resumes."""
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("accumulation", "gradient_checkpointing", "save_every")
        }


def schedule(step: int, steps: int) -> float:
    """The share of the learning rate: a linear warm-up, then a cosine down to FINAL_SHARE."""
    warm = math.ceil(WARM_UP * steps)
    if step < warm:
        return (step + 1) / warm
    return FINAL_SHARE + (1 - FINAL_SHARE) * (1 + math.cos(math.pi * (step + 1 - warm) / (steps - warm))) / 2
