"""Which weights are trained: a new head, LoRA adapters, or all."""

import copy
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Protocol, cast

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from refzoo.loaders.adapter import Factors
from refzoo.loaders.edits import classes_in, foreign_code, is_exactly
from refzoo.loaders.weights import skeleton
from refzoo.loaders.wrappers import unwrapped_tree
from refzoo.models import ModelModule
from refzoo.models.parts import blocks_of
from refzoo.ops.errors import RefzooError, require

from ..fast.packed import Packed
from ..hooks import Patterns, flattened, overriding, select
from ..model import AnyModel
from .base_task import AnyTask
from .recipe import Recipe

ADAPTER = "default"  # peft's name for an adapter that was given none
LAYERS_LISTED = 5


class AdaptedLayer(Protocol):
    """What merging needs of peft's `LoraLayer`."""

    lora_A: Mapping[str, nn.Linear]
    lora_B: Mapping[str, nn.Linear]
    scaling: Mapping[str, float]

    def get_base_layer(self) -> nn.Module: ...


def working_copy(model: AnyModel) -> AnyModel:
    """A model of its own, so that the caller's stays as it is. It shares the weights until `make_trainable`.

    It has none of PyTorch's wrappers: they would rename the weights, and accelerate adds its own.
    """
    module = unwrapped_tree(model.module)
    if not isinstance(module, ModelModule):
        cause = f"{type(module).__name__} is neither a model nor a wrapper that refzoo knows"
        raise RefzooError(f"{cause}; set model.module to the model inside it")
    # `deepcopy` takes whatever it finds here for a copy that it has already made.
    shared = {id(buffer): buffer for buffer in module.buffers()}
    for weight in module.parameters():
        shared[id(weight)] = nn.Parameter(weight.data, weight.requires_grad)
    twin = copy.copy(model)
    twin.module = copy.deepcopy(module, shared)
    twin.metadata = dict(model.metadata)
    return twin


def head_weights(task: AnyTask) -> set[nn.Parameter]:
    return set() if task.head is None else set(task.head.parameters())


def frozen_by_user(task: AnyTask, recipe: Recipe) -> list[str]:
    """The weights that the method would change, and that `requires_grad_(False)` keeps as they are.

    To freeze a whole model, or all its blocks, is the usual start for LoRA or a head. There it keeps nothing out.
    """
    module = task.model.module
    blocks = blocks_of(module).values()
    in_reach = set(module.parameters()) if recipe.method == "full" else set()
    if not _is_frozen(module):
        in_reach |= head_weights(task)
    if recipe.method == "lora" and not all(map(_is_frozen, blocks)):
        in_reach |= {weight for block in blocks for weight in block.parameters()}
    return [name for name, weight in module.named_parameters() if weight in in_reach and not weight.requires_grad]


def _is_frozen(module: nn.Module) -> bool:
    return not any(weight.requires_grad for weight in module.parameters())


def make_trainable(task: AnyTask, recipe: Recipe, frozen: Collection[str]) -> dict[str, nn.Parameter]:
    """Gives the parameters to train, by name."""
    module = task.model.module
    kept = {module.get_parameter(name) for name in frozen}
    kept |= {weight for path in task.frozen for weight in module.get_submodule(path).parameters()}
    in_full = set(module.parameters()) if recipe.method == "full" else head_weights(task)
    module.requires_grad_(False)
    if recipe.method == "lora":
        paths = _lora_targets(module, recipe.targets)
        free = [path for path in paths if not kept.issuperset(module.get_submodule(path).parameters())]
        require(free, "every layer that LoRA would reach is frozen; thaw some with requires_grad_(True)")
        _attach_adapters(module, free, recipe)
    for weight in in_full - kept:
        weight.data = weight.data.clone()  # Until now the caller's model has shared these values.
        weight.requires_grad_()
    weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    require(
        weights, f"every weight that the method {recipe.method} trains is frozen; thaw some with requires_grad_(True)"
    )
    return weights


def _attach_adapters(module: ModelModule, paths: Sequence[str], recipe: Recipe) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    bases = [module.get_submodule(path) for path in paths]
    # peft is given the layers alone. In the model it would match each path with every other, which is slow for
    # thousands of experts, and would take those for the stacked tensors that transformers has.
    layers = nn.ModuleList(_stand_in(base) if isinstance(base, Packed) else base for base in bases)
    settings = LoraConfig(
        r=recipe.rank, lora_alpha=recipe.lora_alpha, lora_dropout=recipe.dropout, target_modules=r"\d+"
    )
    inject_adapter_in_model(settings, layers)
    for path, layer, base in zip(paths, layers, bases, strict=True):
        if isinstance(base, Packed):
            layer.base_layer = base
        module.set_submodule(path, layer)


def _stand_in(packed: Packed) -> nn.Linear:
    """A layer of the same shape with no values. peft reads `weight` many times, and each read would unpack it."""
    rows, columns = packed.weight_shape
    layer = nn.Linear(columns, rows, bias=False, device="meta")
    zero = torch.zeros((), dtype=packed.packed_weight.dtype, device=packed.matrix.device)
    layer.weight = nn.Parameter(zero.expand(rows, columns), requires_grad=False)
    return layer


def _lora_targets(module: ModelModule, targets: Patterns | None) -> list[str]:
    """The plain linear layers of the blocks. Merging an adapter into the weight is right for no other class."""
    inside: dict[str, nn.Module] = {}
    for path, block in blocks_of(module).items():
        inside.update(block.named_modules(prefix=path))
    foreign = foreign_code(module, classes_in(skeleton(module.config)))
    passed_over = [f"{path} {what}" for path, what in foreign.items() if path in inside and _has_matrix(inside[path])]
    if passed_over:
        listed = "; ".join(passed_over[:LAYERS_LISTED])
        warnings.warn(f"LoRA reaches only plain linear layers, and {listed}", stacklevel=2)
    linear = [path for path, part in inside.items() if is_exactly(part, nn.Linear)]
    return select(linear, [_as_pattern(target, linear) for target in flattened([targets or "**"])])


def _as_pattern(target: str, paths: Sequence[str]) -> str:
    """peft's names work too: the end of a path, such as q_proj, and all-linear."""
    if target == "all-linear":
        return "**"
    return f"**.{target}" if any(path.endswith(f".{target}") for path in paths) else target


def _has_matrix(module: nn.Module) -> bool:
    return isinstance(module, Packed) or any(weight.ndim > 1 for weight in module.parameters(recurse=False))


def detach_adapters(module: nn.Module) -> dict[str, Factors]:
    """Takes the LoRA layers out. Gives their factors, by their paths."""
    if "peft" not in sys.modules:
        return {}  # Without peft there is no adapter, and importing it would take seconds.
    from peft.tuners.lora import LoraLayer

    found = {}
    # A block that stands at two paths is written twice, and both copies need the adapter.
    for path, part in list(module.named_modules(remove_duplicate=False)):
        if isinstance(part, LoraLayer):
            layer = cast(AdaptedLayer, part)
            module.set_submodule(path, layer.get_base_layer())
            up, down = (factor[ADAPTER].weight.detach() for factor in (layer.lora_B, layer.lora_A))
            found[path] = Factors(up, down, layer.scaling[ADAPTER])
    return found


@contextmanager
def checkpointing(module: nn.Module) -> Iterator[None]:
    """Each block's activations are computed again in the backward pass, instead of being kept."""
    with ExitStack() as stack:
        for block in blocks_of(module).values():
            recomputed = partial(checkpoint, block.forward, use_reentrant=False)
            stack.enter_context(overriding(block, "forward", recomputed))
        yield
