"""A run's state in one safetensors file: the trained weights, AdamW's moments, and the log so far."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.versioned_files import VersionedFormat
from refzoo.ops.errors import blame, require

CHECKPOINT = VersionedFormat("refzoo-training-checkpoint", 1, "a training checkpoint")
MOMENTS = ("exp_avg", "exp_avg_sq")


def save_checkpoint(
    path: Path,
    weights: Mapping[str, nn.Parameter],
    optimizer: torch.optim.Optimizer,
    progress: Mapping[str, object],
    best: Mapping[str, Tensor],
) -> None:
    tensors = {f"best.{name}": values for name, values in best.items()}
    for name, weight in weights.items():
        tensors[f"weight.{name}"] = weight.detach()
        for key, state in optimizer.state.get(weight, {}).items():
            tensors[f"{key}.{name}"] = state
    CHECKPOINT.write(path, tensors, dict(progress))


class Saved(NamedTuple):
    progress: Settings
    best: dict[str, Tensor]  # the weights with the least validation loss, once there has been a validation


def load_checkpoint(path: Path, weights: Mapping[str, nn.Parameter], optimizer: torch.optim.Optimizer) -> Saved:
    """Restores the weights and the optimiser. Gives what was saved with them."""
    best = {}
    with blame(f"{path} (delete it to start afresh)"):
        progress, stored = CHECKPOINT.read(path)

        def read(key: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
            require(key in stored and stored[key].shape == shape, f"it does not have this model's {key}")
            return stored[key].read(device=device)

        for name, weight in weights.items():
            weight.data.copy_(read(f"weight.{name}", weight.shape, weight.device))
            if f"step.{name}" in stored:  # A weight that has had no gradient has no state.
                state = {"step": read(f"step.{name}", (), torch.device("cpu"))}
                for moment in MOMENTS:
                    state[moment] = read(f"{moment}.{name}", weight.shape, weight.device)
                optimizer.state[weight] = state
        if any("eval_loss" in line for line in progress.get("log", list)):
            best = {name: read(f"best.{name}", weight.shape, torch.device("cpu")) for name, weight in weights.items()}
    return Saved(progress, best)
