"""Starts accelerate, with its processes and trackers, and chooses the devices of a run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from refzoo.devices import is_one_device, parse_spread
from refzoo.evaluation.processes import require_one_device
from refzoo.load_options import LoadOptions
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.loaders.device_map import Devices
from refzoo.model import AnyModel, Model
from refzoo.ops.errors import RefzooError, require

from .recipe import Recipe

if TYPE_CHECKING:  # accelerate is in the extra `train`.
    from accelerate import Accelerator


@contextmanager
def accelerated(
    model: AnyModel | Source,
    options: LoadOptions,
    recipe: Recipe,
    log_with: str | Sequence[str] | None,
    output: Source,
    shard: bool,
) -> Iterator["Accelerator"]:
    """Starts accelerate, on a GPU if any layer is to be on one. The trackers of `log_with` write beside `output`."""
    import accelerate
    from accelerate.state import AcceleratorState, is_initialized

    trackers = [log_with] if isinstance(log_with, str) else list(log_with or ())
    # Runs with neighbouring outputs share this folder, so that TensorBoard shows a sweep together.
    folder = user_path(output).resolve().parent / "runs" if trackers else None
    on_cpu = _is_on_cpu(_asked_devices(model, options), options.get("gpu_layers"))
    require(not on_cpu or recipe.mixed_precision != "fp16", "mixed precision in fp16 needs a GPU; use bf16")
    started_here = not is_initialized()
    # Autocast's cache would keep a copy of every gathered block.
    handlers = [accelerate.AutocastKwargs(cache_enabled=False)] if shard else None
    try:
        accelerator = accelerate.Accelerator(
            cpu=on_cpu,
            mixed_precision=recipe.mixed_precision,
            log_with=trackers or None,
            project_dir=folder,
            kwargs_handlers=handlers,
        )
    except ValueError as error:
        raise RefzooError(f"accelerate cannot train with these settings: {error}") from None
    try:
        # accelerate silently skips a tracker that is not installed.
        missing = set(trackers) - {"all", *map(str, accelerator.log_with)}
        require(not missing, f"log_with: install {' and '.join(sorted(missing))} first")
        yield accelerator
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()
        # accelerate's state is global, and would bind the next run in a notebook to these settings.
        if started_here:
            AcceleratorState._reset_state(reset_partial_state=accelerator.num_processes == 1)


def own_devices(model: AnyModel | Source, options: LoadOptions, accelerator: "Accelerator") -> Devices:
    """Where this process loads the model."""
    if accelerator.num_processes > 1:
        require_one_device(model, options.get("device"), options.get("gpu_layers"))
    asked = _asked_devices(model, options)
    return accelerator.device if accelerator.num_processes > 1 or asked is None else asked


def _asked_devices(model: AnyModel | Source, options: LoadOptions) -> Devices | None:
    """None leaves the choice to accelerate."""
    if "device" in options:
        return options["device"]
    if isinstance(model, Model):
        return model.devices
    if options.get("packed") or options.get("gpu_layers") is not None:
        return "cpu"  # `gpu_layers` then moves that many layers to GPUs.
    return None


def _is_on_cpu(devices: Devices | None, gpu_layers: int | None) -> bool:
    if devices is None:
        return not torch.cuda.is_available()
    used = parse_spread(devices, gpu_layers).devices
    if is_one_device(devices) and gpu_layers is None:
        require(not any(one.index for one in used), "accelerate chooses the GPU; select one with CUDA_VISIBLE_DEVICES")
    return not torch.cuda.is_available() or all(one.type == "cpu" for one in used)
