"""Full training with PyTorch's FSDP2. Each process holds some rows of every weight, of its gradient and its moments.

A block's weights are gathered while it runs. So every process must run the same number of passes.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from refzoo.evaluation.processes import gathered
from refzoo.load_options import LoadOptions
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.device_map import DeviceMap
from refzoo.loaders.memory import require_memory
from refzoo.loaders.weights import Plan, dense_bytes, fill
from refzoo.loading import load_with
from refzoo.model import AnyModel
from refzoo.models import ModelModule
from refzoo.models.parts import CausalStack, blocks_of
from refzoo.ops.errors import RefzooError, require
from refzoo.tasks.base_task import Example
from refzoo.tasks.losses import trained_expert_weights

from .methods import zero_from
from .recipe import Recipe

if TYPE_CHECKING:  # accelerate is in the extra `train`.
    from accelerate import Accelerator

Result = TypeVar("Result")


class Passes:
    """Runs the passes of a model that each process holds whole."""

    is_sharded = False

    def run(self, work: Callable[..., Result], *arguments: object) -> Result:
        return work(*arguments)

    def evened(self, parts: list[list[Example]]) -> list[list[Example]]:
        """This process's parts, and an empty one for each pass that it must run besides."""
        return parts

    def step(self, optimizer: Optimizer) -> None:
        optimizer.step()


class ShardedPasses(Passes):
    is_sharded = True

    def __init__(self, model: AnyModel) -> None:
        """Shards the model. Weights that are still in their file are read a block at a time."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        # The speech model uses its decoder's blocks from outside their forward, where they are not gathered.
        require(model.task != "speech", "shard is for text, decision and classification models; leave it out")
        device = model.device
        mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
        self.root = _Root(model.module)
        for path, block in blocks_of(model.module).items():
            _read(block, f"{path}.", model.origin.stored, model.dtype, device)
            fully_shard(block, mesh=mesh)
        _read(model.module, "", model.origin.stored, model.dtype, device)
        # Gathered weights that outlived a validation would miss the next change to their rows.
        fully_shard(self.root, mesh=mesh, reshard_after_forward=True)

    def run(self, work: Callable[..., Result], *arguments: object) -> Result:
        result: Result = self.root(work, *arguments)
        return result

    def evened(self, parts: list[list[Example]]) -> list[list[Example]]:
        return parts + [[] for _ in range(max(gathered(len(parts))) - len(parts))]

    def step(self, optimizer: Optimizer) -> None:
        advice = "use one that updates each value by itself, such as AdamW or SGD"
        refusal = f"{type(optimizer).__name__} cannot train sharded weights; {advice}"
        try:
            optimizer.step()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # PyTorch has no rule for one of its operations on sharded tensors.
            raise RefzooError(refusal) from error
        for weight, state in optimizer.state.items():  # A checkpoint could not say how any other state is spread.
            require(all(getattr(value, "shape", ()) in ((), weight.shape) for value in state.values()), refusal)


class _Root(nn.Module):
    """Has the weights outside the blocks gathered for a whole loss, which may call the backbone and the head apart."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[..., object], *arguments: object) -> object:
        with ExitStack() as stack:
            for block in blocks_of(self.module).values():
                stack.enter_context(block.register_forward_hook(_reach_every_expert, prepend=True))
            return work(*arguments)


def _reach_every_expert(block: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """The processes exchange a block's gradients as one tensor, so they must all have the same ones."""
    weights = trained_expert_weights(block) if torch.is_grad_enabled() else []
    return output + zero_from(weights, output.device) if weights else output


def check_sharding(recipe: Recipe, accelerator: "Accelerator", options: LoadOptions, calibrates: bool) -> None:
    require(recipe.method == "full", f"shard is for the method full, and {recipe.method} trains few weights")
    require(not options.get("packed"), "packed weights cannot be trained; leave out packed")
    require(recipe.mixed_precision != "fp16", "shard does not scale the loss, which fp16 needs; use bf16")
    require(not calibrates, "shard cannot calibrate; leave out calibration_data, and run calibrate on the export")
    advice = "start them with `accelerate launch --multi_gpu --num_processes N`, without its own FSDP or DeepSpeed"
    require(accelerator.num_processes > 1, f"shard needs several processes; {advice}")
    require(accelerator.distributed_type.name.startswith("MULTI_"), f"shard needs plain processes; {advice}")


def load_unread(source: Source, **options: Unpack[LoadOptions]) -> AnyModel:
    """A model whose weights stay on the meta device until `ShardedPasses` reads them."""
    return load_with(_final_norm_only, source, **options)


def _final_norm_only(planned: Plan, devices: DeviceMap, dtype: torch.dtype, packed: bool) -> ModelModule:
    """That norm says which device the model is on."""
    require(dtype == torch.float32, "load the model in float32 to shard it")
    for path, stack in planned.module.named_modules():
        if isinstance(stack, CausalStack):
            device = devices.of(f"{path}.norm")
            require_memory(dense_bytes(planned.module, dtype) // distributed.get_world_size(), device, {})
            _read(stack.norm, f"{path}.norm.", planned.merged(), dtype, device)
    return planned.module


def _read(part: nn.Module, prefix: str, stored: Mapping[str, Stored], dtype: torch.dtype, device: torch.device) -> None:
    own = {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}
    fill(part, own, dtype, DeviceMap.all_on(device))
