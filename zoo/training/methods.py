"""Which weights are trained: a new head, LoRA adapters, or all."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from refzoo.fast.packed import Packed
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.edits import is_exactly
from refzoo.loaders.lora import Factors
from refzoo.loaders.shards import is_sharded, own_rows, set_values, whole
from refzoo.models import ModelModule
from refzoo.models.parts import blocks_of
from refzoo.ops.errors import require
from refzoo.patterns import Patterns, flattened, select
from refzoo.tasks.base_task import AnyTask

from .recipe import Recipe
from .rounding import Rounding, keep_rows, merged_product, rate_shares, see_as_stored

ADAPTER = "default"  # peft's name for an adapter that was given none


class Trainable(NamedTuple):
    weights: dict[str, nn.Parameter]
    roundings: dict[str, Rounding]  # by the names of the weights that are trained or adapted, and exported rounded
    rate_shares: dict[str, float]  # of the learning rate, for the weights that do not get all of it


def head_weights(task: AnyTask) -> set[nn.Parameter]:
    return set() if task.head is None else set(task.head.parameters())


def frozen_by_user(task: AnyTask, recipe: Recipe) -> list[str]:
    """The weights that the method would change, and that `requires_grad_(False)` keeps as they are.

    Users often freeze a whole model, or all its blocks, before they train LoRA or a head, so that is ignored.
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


def make_trainable(
    task: AnyTask,
    recipe: Recipe,
    frozen: Collection[str],
    blocks: Mapping[str, Stored] | None = None,
    factors: Mapping[str, Factors] | None = None,
) -> Trainable:
    """`blocks` has the untrained weights as the export's type holds them, if training is to see them so.

    LoRA starts from `factors`, if there are any.
    """
    module = task.model.module
    kept = {module.get_parameter(name) for name in frozen}
    kept |= {weight for path in task.frozen for weight in module.get_submodule(path).parameters()}
    in_full = set(module.parameters()) if recipe.method == "full" else head_weights(task)
    module.requires_grad_(False)
    adapted = []
    if recipe.method == "lora":
        paths = list(factors or lora_targets(module, recipe.targets))
        adapted = [path for path in paths if not kept.issuperset(module.get_submodule(path).parameters())]
        require(adapted, "every layer that LoRA would reach is frozen; unfreeze some with requires_grad_(True)")
        require(not factors or adapted == paths, "some of the adapter's layers are frozen; use requires_grad_(True)")
    if task.head is not None and not any(map(is_sharded, in_full)):
        task.head.float()
    changing = (in_full - kept) | {weight for path in adapted for weight in module.get_submodule(path).parameters()}
    names = {name for name, weight in module.named_parameters(remove_duplicate=False) if weight in changing}
    roundings = see_as_stored(module, blocks or {}, names | {f"{path}.weight" for path in adapted}, recipe.seed)
    for name, weight in module.named_parameters():
        if weight in in_full and weight not in kept:
            if name in roundings:
                set_values(weight, roundings[name].start(whole(weight.data)))
                keep_rows(roundings[name], own_rows(weight))
            elif not is_sharded(weight):  # Until now the caller's model has shared these values.
                weight.data = weight.data.clone()
            weight.requires_grad_()
    if adapted:
        _attach_adapters(module, adapted, recipe, roundings, factors or {})
    weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    cause = f"every weight that the method {recipe.method} trains is frozen"
    require(weights, f"{cause}; unfreeze some with requires_grad_(True)")
    return Trainable(weights, roundings, rate_shares(blocks) if blocks and recipe.method == "full" else {})


def _attach_adapters(
    module: ModelModule,
    paths: Sequence[str],
    recipe: Recipe,
    roundings: Mapping[str, Rounding],
    factors: Mapping[str, Factors],
) -> None:
    from peft import LoraConfig, inject_adapter_in_model
    from peft.tuners.lora import LoraLayer

    bases = [module.get_submodule(path) for path in paths]
    # peft is given the layers alone. In the model it would match each path with every other, which is slow for
    # thousands of experts, and would take those for the stacked tensors that transformers has.
    layers = nn.ModuleList(_stand_in(base) if isinstance(base, Packed) else base for base in bases)
    settings = LoraConfig(
        r=recipe.rank, lora_alpha=recipe.lora_alpha, lora_dropout=recipe.dropout, target_modules=r"\d+"
    )
    inject_adapter_in_model(settings, layers)
    for path, layer, base in zip(paths, layers, bases, strict=True):
        assert isinstance(layer, LoraLayer)
        if isinstance(base, Packed):
            layer.base_layer = base
        # peft makes the factors in the base's type, and bfloat16 would round their updates away.
        down, up = layer.lora_A[ADAPTER].float(), layer.lora_B[ADAPTER].float()
        if path in factors:
            down.weight.data.copy_(factors[path].down)
            up.weight.data.copy_(factors[path].up)
        rounding = roundings.get(f"{path}.weight")
        forward = partial(_rounded_adapted, rounding) if rounding else _adapted
        layer.forward = partial(forward, base, layer.lora_dropout[ADAPTER], down, up, layer.scaling[ADAPTER])
        _move_hooks(base, layer)
        module.set_submodule(path, layer)


def _adapted(base: nn.Module, dropout: nn.Module, down: nn.Linear, up: nn.Linear, scale: float, x: Tensor) -> Tensor:
    """peft's sum in a cheaper order, which scales the few values between the factors and runs the base last.

    Gradient checkpointing stops at the last value that the backward pass needs, and so skips a block's last product.
    """
    update = up(down(dropout(x.to(down.weight.dtype))) * scale)
    y = base(x)
    return (y + update).to(y.dtype)


def _rounded_adapted(
    rounding: Rounding, base: nn.Linear, dropout: nn.Module, down: nn.Linear, up: nn.Linear, scale: float, x: Tensor
) -> Tensor:
    """The values are those of the merged and rounded matrix. The factors' gradient passes over the rounding."""
    update = up(down(dropout(x.detach().to(down.weight.dtype))) * scale)
    y = merged_product(base, rounding, Factors(up.weight, down.weight, scale), x)
    return y + (update - update.detach()).to(y.dtype)


def _move_hooks(source: nn.Module, target: nn.Module) -> None:
    """A hook or a patch must see the adapted layer's input and output, as it will once the adapter is merged."""
    for table in [name for name in vars(source) if name.startswith(("_forward_hooks", "_forward_pre_hooks"))]:
        getattr(target, table).update(getattr(source, table))
        getattr(source, table).clear()


def _stand_in(packed: Packed) -> nn.Linear:
    """A layer of the same shape with no values. peft reads `weight` many times, and each read would unpack it."""
    rows, columns = packed.weight_shape
    layer = nn.Linear(columns, rows, bias=False, device="meta")
    zero = torch.zeros((), dtype=packed.packed_weight.dtype, device=packed.matrix.device)
    layer.weight = nn.Parameter(zero.expand(rows, columns), requires_grad=False)
    return layer


def lora_targets(module: ModelModule, targets: Patterns | None) -> list[str]:
    """The plain linear layers of the blocks. Merging an adapter into the weight is right for no other class."""
    inside: dict[str, nn.Module] = {}
    for path, block in blocks_of(module).items():
        inside.update(block.named_modules(prefix=path))
    linear = [path for path, part in inside.items() if is_exactly(part, nn.Linear)]
    return select(linear, [_as_pattern(target, linear) for target in flattened([targets or "**"])])


def _as_pattern(target: str, paths: Sequence[str]) -> str:
    """peft's names work too: the end of a path, such as q_proj, and all-linear."""
    if target == "all-linear":
        return "**"
    return f"**.{target}" if any(path.endswith(f".{target}") for path in paths) else target


def detach_adapters(module: nn.Module) -> dict[str, Factors]:
    """Takes the LoRA layers out. Gives their factors, by their paths."""
    from peft.tuners.lora import LoraLayer

    found = {}
    # A block that stands at two paths is written twice, and both copies need the adapter.
    for path, layer in list(module.named_modules(remove_duplicate=False)):
        if isinstance(layer, LoraLayer):
            _move_hooks(layer, layer.base_layer)
            module.set_submodule(path, layer.base_layer)
            up = layer.lora_B[ADAPTER].weight.detach()
            down = layer.lora_A[ADAPTER].weight.detach()
            found[path] = Factors(up, down, layer.scaling[ADAPTER])
    return found


def zero_from(weights: Sequence[nn.Parameter], device: torch.device) -> Tensor:
    """A term that gives each weight a gradient of zero.

    Without it, the processes would wait for the gradient of an expert that no token chose. And whether AdamW steps that
    expert would depend on the padding, which also chooses experts.
    """
    return torch.stack([weight.sum().to(device) for weight in weights]).sum() * 0
