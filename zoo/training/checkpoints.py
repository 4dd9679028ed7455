"""A run's state in one safetensors file, its log with a line of JSON for each step, and the names of both.

A checkpoint's name hashes the model, the examples and the settings, so that only the same run resumes from it.
Users keep checkpoints across releases, so that name must never change.
"""

import glob
import hashlib
import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import torch
from torch import Tensor, nn

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.user_paths import require_replaceable
from refzoo.loaders.containers.versioned_files import VersionedFormat
from refzoo.loaders.shards import sharded_like, whole
from refzoo.model import AnyModel
from refzoo.ops.blocks import PLAIN_TYPES
from refzoo.ops.errors import blame, require
from refzoo.tasks.base_task import Example
from refzoo.tasks.trained_rows import weights_checksum

from .optimizers import group_settings, restore, state_of
from .recipe import Recipe

CHECKPOINT = VersionedFormat("refzoo-training-checkpoint", 2, "a training checkpoint")
AFRESH = "(delete it to start afresh)"
# These fields of the configs are always part of a name. Any other counts only if it is not at its default.
ALWAYS_NAMED = frozenset(
    """
    attention_bias attention_dropout attention_factor backbone base beta_fast beta_slow conv_kernel_size dither
    encoder factor factors head_dim hidden_act hidden_size high intermediate_size languages layer_norm_eps llama3 low
    max_input_tokens max_options max_position_embeddings mlp_bias num_attention_heads num_hidden_layers
    num_key_value_heads num_mel_bins original_context pairing rms_norm_eps rope scale score_bias
    subsampling_conv_channels temperatures tie_word_embeddings truncate vocab_size width yarn
    """.split()  # noqa: SIM905
)
SAMPLED_VALUES = 4096
LINE_START = re.compile(rb'\{"step": \d+, "epoch": \d+, "loss": [^,]+, "lr": [^,]+, "grad_norm": ')
CUT_LINE = re.compile(rb"\{[^}\n]*\Z")  # A kill may end a log in the middle of a line.


def save_checkpoint(
    path: Path,
    weights: Mapping[str, nn.Parameter],
    optimizer: torch.optim.Optimizer,
    progress: Mapping[str, object],
    best: Mapping[str, Tensor],
) -> None:
    tensors, values = state_of(optimizer, weights)
    tensors |= {f"weight.{name}": weight.detach() for name, weight in weights.items()}
    tensors |= {f"best.{name}": weight for name, weight in best.items()}
    CHECKPOINT.write(path, tensors, {**progress, "state": values, "groups": group_settings(optimizer)})


def read_progress(path: Path) -> Settings:
    with blame(f"{path} {AFRESH}"):
        return CHECKPOINT.read(path)[0]


def load_checkpoint(
    path: Path, weights: Mapping[str, nn.Parameter], optimizer: torch.optim.Optimizer
) -> dict[str, Tensor]:
    """Restores the weights and the optimiser. Gives the weights with the least validation loss."""
    with blame(f"{path} {AFRESH}"):
        progress, stored = CHECKPOINT.read(path)

        def read(kind: str, name: str) -> Tensor:
            key = f"{kind}.{name}"
            require(key in stored and stored[key].shape == weights[name].shape, f"it does not have this model's {key}")
            return sharded_like(weights[name], stored[key].read())

        def read_state(key: str) -> Tensor:
            values = stored[key].read(PLAIN_TYPES[stored[key].kind])
            weight = weights.get(key.partition(".")[2])
            return sharded_like(weight, values) if weight is not None and weight.shape == values.shape else values

        for name, weight in weights.items():
            weight.data.copy_(read("weight", name))
        state = {key: read_state(key) for key in stored if not key.startswith(("weight.", "best."))}
        restore(optimizer, weights, state | progress.get("state", dict, {}), progress.get("groups", list, []))
        is_validated = any("eval_loss" in line for line in progress.get("log", list))
        return {name: read("best", name).cpu() for name in weights} if is_validated else {}


class RunFiles(NamedTuple):
    output: Path
    checkpoint: Path
    short_named: Path  # the checkpoint as release 280491e named it, without the checksum of the weights
    log: Path

    @property
    def are_of_a_release(self) -> bool:
        """Whether a release up to 22496a0 began this run. Those trained unrounded weights, whatever `quant` was."""
        return any(
            path.exists() and "settings" not in read_progress(path) for path in (self.checkpoint, self.short_named)
        )


def run_files(output: Path, name: str, model: AnyModel) -> RunFiles:
    """Also makes their folder, and refuses any other file in the log's place."""
    if output.name in ("", ".."):  # "." has no name to build on.
        output = output.resolve()
    with blame(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    log = output.with_name(f"{output.name}.log.jsonl")
    require_replaceable(log, "a training log", is_log)
    return RunFiles(
        output=output,
        checkpoint=output.with_name(f"{output.name}.checkpoint-{name}-{weights_checksum(model)}.safetensors"),
        short_named=output.with_name(f"{output.name}.checkpoint-{name}.safetensors"),
        log=log,
    )


def warn_of_other_runs(output: Path, own: Iterable[Path]) -> None:
    found = output.parent.glob(f"{glob.escape(output.name)}.checkpoint-*")
    for other in sorted(set(found) - set(own)):
        warnings.warn(f"{other} is of a run with another model, data or settings; it is left as it is", stacklevel=4)


def name_run(
    model: AnyModel,
    examples: Iterable[Example],
    to_validate: Iterable[Example],
    frozen: Iterable[str],
    recipe: Recipe,
    *loss_settings: object,
) -> str:
    """Hashes the settings, the config, the first values of each dense weight, and the examples."""
    described = f"({recipe.result_settings()!r}, {_described(model.config)}, {loss_settings!r})"
    digest = hashlib.sha256(described.encode())
    for weight in model.module.parameters():
        sample = whole(weight).detach().flatten()[:SAMPLED_VALUES].cpu().contiguous()
        digest.update(sample.view(torch.uint8).numpy().tobytes())  # NumPy has no bfloat16.
    trained = (example.identity for example in examples)
    validated = (("validation", example.identity) for example in to_validate)
    for identity in chain(trained, validated, (("frozen", name) for name in frozen)):
        digest.update(repr(identity).encode())
    return digest.hexdigest()[:10]


def _described(value: object) -> str:
    """As `repr`, but a field that a later release adds to a config changes nothing until it is used."""
    if not is_dataclass(value):
        return repr(value)
    parts = [
        f"{field.name}={_described(vars(value)[field.name])}"
        for field in fields(value)
        if field.name in ALWAYS_NAMED or vars(value)[field.name] != field.default
    ]
    return f"{type(value).__qualname__}({', '.join(parts)})"


class Validated(TypedDict):
    """The figures on the validation rows after a step. Step 0 is the model that the run starts from."""

    step: int
    eval_loss: NotRequired[float]
    eval_accuracy: NotRequired[float]


class LogLine(Validated):
    """Steps and epochs count from 1 here."""

    epoch: int
    loss: float  # the task's own
    lr: float
    grad_norm: float | None  # None where fp16 overflowed
    balance_loss: NotRequired[float]  # of a model with experts, before its coefficient
    start: NotRequired[Validated]  # step 0, in the first line of a run with validation


def validated(log: Sequence[LogLine]) -> list[Validated]:
    start = [line["start"] for line in log[:1] if "start" in line]
    return [*start, *(line for line in log if "eval_loss" in line)]


def as_text(lines: Iterable[LogLine]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)


def is_log(path: Path) -> bool:
    with path.open("rb") as file:
        return all(LINE_START.match(line) or (index and CUT_LINE.match(line)) for index, line in enumerate(file))
