"""peft's LoRA on the two stacks in which transformers 5 holds a layer's experts, as an update for each expert."""

from typing import NamedTuple

from refzoo.models.decoder import ExpertsConfig
from refzoo.ops.errors import RefzooError, require

from ..adapter import Factor, LowRank


class Stack(NamedTuple):
    name: str
    parts: tuple[str, ...]  # the layers of an expert whose rows it holds, one after another
    rows: int  # of each part
    columns: int


def is_stack(module: str) -> bool:
    """peft wraps the module once for each stack, so the inner wrapper's path ends in `base_layer`."""
    return module.removesuffix(".base_layer").endswith(".experts")


def stack_of(update: LowRank, config: ExpertsConfig, can_be_transposed: bool) -> Stack:
    """Only the shapes say which stack the factors are for. With `can_be_transposed`, they must also rule that out."""
    width, inner = config.hidden_size, config.moe_intermediate_size
    stacks = {
        (2 * inner, width): Stack("gate_up_proj", ("gate_proj", "up_proj"), inner, width),
        (width, inner): Stack("down_proj", ("down_proj",), width, inner),
    }
    shape = (update.up.shape[0], update.down.shape[1])
    if shape not in stacks or (can_be_transposed and shape[::-1] in stacks):
        cause = f"{update.up.stored.name} does not fit the experts, or may be transposed, as an older peft wrote it"
        raise RefzooError(f"{cause}; merge the adapter with the peft that made it")
    return stacks[shape]


def by_expert(path: str, update: LowRank, stack: Stack, experts: int) -> dict[str, LowRank]:
    """`down` has the experts' rows one expert after another, while in `up` the experts take the columns in turn."""
    up, down = update.up.stored, update.down.stored
    rank, rest = divmod(down.shape[0], experts)
    require(rank and not rest and up.shape[1] == down.shape[0], f"{up.name} is not for {experts} experts")
    updates = {}
    for expert in range(experts):
        own_down = Factor(down.part(expert * rank * stack.columns, (rank, stack.columns)))
        for index, part in enumerate(stack.parts):
            rows = up.part(index * stack.rows * up.shape[1], (stack.rows, up.shape[1]))
            own_up = Factor(rows, columns=range(expert, up.shape[1], experts))
            updates[f"{path}.{expert}.{part}.weight"] = LowRank(own_up, own_down, update.scale)
    return updates
