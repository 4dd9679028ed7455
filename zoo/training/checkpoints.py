"""A run's state in one safetensors file: the trained weights, AdamW's moments, and the log so far."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from refzoo.loaders.atomic import replacing_file
from refzoo.loaders.json_files import parse_json
from refzoo.loaders.safetensors_reader import open_safetensors
from refzoo.loaders.settings import Settings
from refzoo.ops.errors import blame, require

FORMAT, FORMAT_VERSION = "refzoo-training-checkpoint", 1
MOMENTS = ("step", "exp_avg", "exp_avg_sq")


def save_checkpoint(
    path: Path, weights: Mapping[str, nn.Parameter], optimizer: torch.optim.Optimizer, progress: dict[str, Any]
) -> None:
    tensors = {f"weight.{name}": weight.detach() for name, weight in weights.items()}
    tensors |= {
        f"{key}.{name}": state
        for name, weight in weights.items()
        for key, state in optimizer.state.get(weight, {}).items()
    }
    about = {"format": FORMAT, "format_version": FORMAT_VERSION} | progress
    with replacing_file(path) as file:
        save_file(
            {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, file, {"refzoo": json.dumps(about)}
        )


def load_checkpoint(path: Path, weights: Mapping[str, nn.Parameter], optimizer: torch.optim.Optimizer) -> Settings:
    """Restores the weights and the optimiser. Gives the progress that was saved with them."""
    with blame(f"{path} (delete it to start afresh)"):
        metadata, stored = open_safetensors(path)
        about = Settings(parse_json(Settings(metadata).get("refzoo", str)))
        about.expect({"format": FORMAT})
        require(about.size("format_version") <= FORMAT_VERSION, "it was written by a newer refzoo")
        for name, weight in weights.items():
            saved = stored.get(f"weight.{name}")
            require(saved and saved.shape == weight.shape, f"it does not have this model's {name}")
            weight.data.copy_(stored[f"weight.{name}"].read())
            if all(f"{key}.{name}" in stored for key in MOMENTS):
                optimizer.state[weight] = {
                    key: stored[f"{key}.{name}"].read(device="cpu" if key == "step" else weight.device)
                    for key in MOMENTS
                }
    return about
