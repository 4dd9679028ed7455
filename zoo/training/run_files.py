"""The files that a run keeps beside its output."""

import glob
import warnings
from pathlib import Path
from typing import NamedTuple

from refzoo.loaders.containers.user_paths import require_replaceable
from refzoo.ops.errors import blame

from .logs import is_log
from .loop import Trainer
from .run_names import RunName


class RunFiles(NamedTuple):
    output: Path
    checkpoint: Path
    short_named: Path  # the checkpoint as version 0.1 named it
    log: Path


def run_files(output: Path, name: RunName) -> RunFiles:
    """Also makes their folder, and refuses any other file in the log's place."""
    if output.name in ("", ".."):  # "." has no name to build on.
        output = output.resolve()
    with blame(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    log = output.with_name(f"{output.name}.log.jsonl")
    require_replaceable(log, "a training log", is_log)
    return RunFiles(
        output=output,
        checkpoint=output.with_name(f"{output.name}.checkpoint-{name}.safetensors"),
        short_named=output.with_name(f"{output.name}.checkpoint-{name.short}.safetensors"),
        log=log,
    )


def trackers_folder(output: Path) -> Path:
    """Runs with neighbouring outputs share it, so that TensorBoard shows a sweep together."""
    return output.resolve().parent / "runs"


def own_checkpoints(files: RunFiles, trainer: Trainer) -> list[Path]:
    """Those that this run has written before, the latest first. A warning names any other of the same output."""
    own = [files.checkpoint] if files.checkpoint.exists() else []
    # The short name does not cover packed weights, so there the first step's loss must show the base to be the same.
    if files.short_named.exists() and (not trainer.task.model.packed or trainer.starts_like(files.short_named)):
        own.append(files.short_named)
    found = files.output.parent.glob(f"{glob.escape(files.output.name)}.checkpoint-*")
    for other in sorted(set(found) - set(own)):
        warnings.warn(f"{other} is of a run with another model, data or settings; it is left as it is", stacklevel=3)
    return own
