"""The optimiser of a run, and its state as tensors and JSON."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from refzoo.loaders.plain_numbers import plain_tree
from refzoo.ops.errors import require

from .methods import Trainable
from .recipe import Recipe

MakeOptimizer = Callable[[list[dict[str, Any]]], Optimizer]


def new_optimizer(
    trainable: Trainable, in_head: Collection[nn.Parameter], recipe: Recipe, make: MakeOptimizer | None
) -> Optimizer:
    """Norms and biases do not decay. A group has no rate or decay where the recipe leaves that to the optimiser."""
    alike: dict[tuple[float | None, float | None], list[nn.Parameter]] = defaultdict(list)
    weights, _, shares = trainable
    for name in sorted(weights, key=lambda name: -shares.get(name, 1)):  # The log has the first group's rate.
        weight = weights[name]
        lr = recipe.head_lr if weight in in_head else recipe.lr
        if lr is not None:
            lr *= shares.get(name, 1)
        decay = recipe.weight_decay if weight.ndim > 1 else 0.0
        alike[lr, decay].append(weight)
    groups = []
    for (lr, decay), members in alike.items():
        settings = {"params": members, "lr": lr, "weight_decay": decay}
        groups.append({key: value for key, value in settings.items() if value is not None})
    optimizer = (make or torch.optim.AdamW)(groups)
    require(isinstance(optimizer, Optimizer), f"optimizer must give a torch optimiser, not {type(optimizer).__name__}")
    require(not isinstance(optimizer, torch.optim.LBFGS), "LBFGS needs a closure, which finetune does not give")
    held = [weight for group in optimizer.param_groups for weight in group["params"]]
    cause = "the optimiser must hold the weights in the groups that it is given, since finetune trains a copy"
    require(set(held) == set(weights.values()), cause)
    require(
        all(group.get("lr") is not None for group in optimizer.param_groups), "the optimiser has no rate to schedule"
    )
    return optimizer


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Some optimisers keep a part of their state here."""
    return [
        {key: plain_tree(value) for key, value in group.items() if key != "params" and _is_json(value)}
        for group in optimizer.param_groups
    ]


def state_of(optimizer: Optimizer, weights: Mapping[str, nn.Parameter]) -> tuple[dict[str, Tensor], dict[str, object]]:
    """The tensors and the plain values, each by `<key>.<the weight's name>`."""
    tensors = {}
    values = {}
    for name, weight in weights.items():
        for key, state in optimizer.state.get(weight, {}).items():
            require(isinstance(state, Tensor) or _is_json(state), f"a checkpoint cannot hold the optimiser's {key}")
            if isinstance(state, Tensor):
                tensors[f"{key}.{name}"] = state
            else:
                values[f"{key}.{name}"] = state
    return tensors, values


def restore(
    optimizer: Optimizer, weights: Mapping[str, nn.Parameter], state: Mapping[str, object], groups: list[dict[str, Any]]
) -> None:
    """Undoes `state_of` and `group_settings`. PyTorch puts each tensor on the device that the optimiser needs."""
    held = (weight for group in optimizer.param_groups for weight in group["params"])
    numbers = {weight: number for number, weight in enumerate(held)}
    whole = optimizer.state_dict()
    for stored_name, value in state.items():
        key, _, name = stored_name.partition(".")
        require(name in weights, f"it has the {key} of {name}, which this run does not train")
        whole["state"].setdefault(numbers[weights[name]], {})[key] = value
    for group, settings in zip(whole["param_groups"], groups, strict=False):
        group.update(settings)
    optimizer.load_state_dict(whole)


def _is_json(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return value is None or isinstance(value, int | float | str)
