"""peft's LoRA on the two stacks in which transformers 5 holds a layer's experts, as an update for each expert."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch

from refzoo.loaders.lora import Factor, Factors, LowRank
from refzoo.models.decoder import ExpertsConfig
from refzoo.ops.errors import RefzooError, require

_IN_AN_EXPERT = re.compile(r"(?P<experts>.+\.experts)\.\d+\.\w+")


class Stack(NamedTuple):
    name: str
    parts: tuple[str, ...]  # the layers of an expert whose rows it holds, one after another
    rows: int  # of each part
    columns: int


def _stacks(config: ExpertsConfig) -> tuple[Stack, Stack]:
    """In the order in which peft wraps them."""
    width, inner = config.hidden_size, config.moe_intermediate_size
    widening = Stack("gate_up_proj", ("gate_proj", "up_proj"), inner, width)
    narrowing = Stack("down_proj", ("down_proj",), width, inner)
    return widening, narrowing


def is_stack(module: str) -> bool:
    """peft wraps the module once for each stack, so the inner wrapper's path ends in `base_layer`."""
    return module.removesuffix(".base_layer").endswith(".experts")


def stack_of(update: LowRank, config: ExpertsConfig, can_be_transposed: bool) -> Stack:
    """Finds the stack by the factors' shapes. An old peft may transpose them, so an ambiguous shape is refused."""
    stacks = {(len(stack.parts) * stack.rows, stack.columns): stack for stack in _stacks(config)}
    shape = (update.up.shape[0], update.down.shape[1])
    if shape not in stacks or (can_be_transposed and shape[::-1] in stacks):
        cause = f"{update.up.stored.name} does not fit the experts, or may be transposed, as an older peft wrote it"
        raise RefzooError(f"{cause}; merge the adapter with the peft that made it")
    return stacks[shape]


def by_expert(path: str, update: LowRank, stack: Stack, experts: int, is_grouped: bool) -> dict[str, LowRank]:
    """`down` holds the experts one after another. peft interleaves them in `up`, unless it `is_grouped` like `down`."""
    up, down = update.up.stored, update.down.stored
    rank, rest = divmod(down.shape[0], experts)
    require(rank and not rest and up.shape[1] == down.shape[0], f"{up.name} is not for {experts} experts")
    updates = {}
    for expert in range(experts):
        own_down = Factor(down.part(expert * rank * stack.columns, (rank, stack.columns)))
        columns = range(expert * rank, (expert + 1) * rank) if is_grouped else range(expert, up.shape[1], experts)
        for index, part in enumerate(stack.parts):
            rows = up.part(index * stack.rows * up.shape[1], (stack.rows, up.shape[1]))
            own_up = Factor(rows, columns=columns)
            updates[f"{path}.{expert}.{part}.weight"] = LowRank(own_up, own_down, update.scale)
    return updates


class Stacked(NamedTuple):
    factors: dict[str, Factors]  # by peft's paths
    modules: list[str]  # the paths of those that are linear layers in transformers too
    parameters: list[str]  # the weights that peft must be given by name


def as_stacks(factors: Mapping[str, Factors], config: ExpertsConfig) -> Stacked:
    """The reverse of `by_expert`. A stack's rank is that of its parts together."""
    found = Stacked({}, [], [])
    layers = {}
    for path, pair in factors.items():
        if inside := _IN_AN_EXPERT.fullmatch(path):
            layers[inside["experts"]] = pair
            continue
        found.factors[path] = pair
        if path.endswith(".mlp.gate"):
            found.parameters.append(f"{path}.weight")
        else:
            found.modules.append(path)
    for path, like in layers.items():
        # Both stacks are written, so that peft nests its two wrappers alike in every layer.
        for stack, wrapper in zip(_stacks(config), (f"{path}.base_layer", path), strict=True):
            found.factors[wrapper] = _stacked(factors, path, stack, config.num_experts, like)
            found.parameters.append(f"{path}.{stack.name}")
    return found


def _stacked(factors: Mapping[str, Factors], path: str, stack: Stack, experts: int, like: Factors) -> Factors:
    """A layer that has no adapter gets factors of zero."""
    rank = len(like.down)
    nothing = Factors(like.up.new_zeros(stack.rows, rank), like.down.new_zeros(rank, stack.columns), like.scale)
    ups = []
    downs = []
    for expert in range(experts):
        parts = [factors.get(f"{path}.{expert}.{part}", nothing) for part in stack.parts]
        ups.append(torch.block_diag(*(part.up for part in parts)))
        downs.append(torch.cat([part.down for part in parts]))
    return Factors(torch.stack(ups, -1).flatten(1), torch.cat(downs), like.scale)
