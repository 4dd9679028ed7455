"""A module that computes with another's weights."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import permutations
from typing import cast

from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.fast.packed import Packed
from refzoo.goldens.diagnose.mistakes.mistake import Mistake, Site
from refzoo.goldens.record.keys import split_key
from refzoo.ops.devices import brought_to

from .scene import NEIGHBOURS, Call, Forward, Scene, is_leaf, path_of, stack_of


def other_weights(scene: Scene) -> Iterator[Mistake]:
    """The weights of another module in the block. A swap comes first if the other's output is wrong too."""
    for block in scene.examples():
        weighted = _weighted(scene, block)
        for role, other in permutations(weighted, 2):
            if not _are_alike(weighted[role], weighted[other]):
                continue
            first, second = sorted((role, other))
            changes = {role: partial(_as_role, other), other: partial(_as_role, role)}
            swap = scene.in_blocks(f"the weights of {first} and {second} swapped", changes)
            one_way = scene.in_blocks(f"the weight of {other} in {role}", {role: changes[role]})
            both_are_wrong = all(scene.prefix + path_of(block, one) in scene.wrong_keys for one in (role, other))
            if both_are_wrong:
                yield swap
            yield one_way
            if role > other:
                yield swap


def other_layers(scene: Scene) -> Iterator[Mistake]:
    """The weights of another layer: in all of a block, in one of its halves, or in one module."""
    _, failing = split_key(scene.key)
    for block in scene.examples():
        weighted = list(_weighted(scene, block))
        own_role = failing.removeprefix(f"{block}.")
        parts = {"": weighted} | {
            part: [role for role in weighted if role == part or role.startswith(f"{part}.")]
            for part in (*(role.partition(".")[0] for role in weighted), *weighted)
        }
        # Where the failing module has weights, the port's tensors show no more than that these are another's.
        if own_role in weighted:
            parts = {own_role: [own_role]}
        for which in NEIGHBOURS:
            for part, roles in parts.items():
                cause = f"the weights of {which} in {part}" if part else f"the weights of {which}"
                yield scene.in_blocks(cause, {role: partial(_as_layer, which, role) for role in roles})
        if len(scene.blocks) == 1:
            part, roles = next(iter(parts.items()))
            for other in stack_of(scene.run, block):
                cause = f"the weights of {path_of(other, part)}"
                yield scene.in_blocks(cause, {role: partial(_as_layer, other, role) for role in roles})


def outside_the_blocks(scene: Scene) -> Iterator[Mistake]:
    """A final norm with a block's weight; and an embedding and an output matrix that stand in for each other."""
    blocks = tuple(f"{block}." for block in scene.run.blocks)
    ends = blocks[:1] + blocks[-1:]
    outside = [path for path in scene.modules if not path.startswith(blocks) and _has_weights(scene.modules[path])]
    for path in (path for path in outside if path in scene.suspects):
        module = scene.modules[path]
        for other_path, other in scene.modules.items():
            if other_path == path or not (other_path in outside or other_path.startswith(ends)):
                continue
            cause = f"the weight of {other_path} in {path}"
            own = f"^{re.escape(path)}$"
            if _are_alike(module, other):
                yield Mistake(cause, nn.Module, partial(_as_module, other), paths=own)
            elif _are_table_and_head(other, module):
                cause += ", as if they were tied; this model has an output matrix of its own"
                yield Mistake(cause, nn.Linear, partial(_times_table, other), paths=own)
            elif _are_table_and_head(module, other):
                yield Mistake(cause, nn.Embedding, partial(_rows_of, other), paths=own)


def _weighted(scene: Scene, block: str) -> dict[str, nn.Module]:
    return {role: module for role, module in scene.roles(block).items() if _has_weights(module)}


def _has_weights(module: nn.Module) -> bool:
    return isinstance(module, Packed) or (is_leaf(module) and next(module.parameters(), None) is not None)


def _are_alike(first: nn.Module, second: nn.Module) -> bool:
    if isinstance(first, nn.Linear) and isinstance(second, nn.Linear):
        return (first.in_features, first.out_features) == (second.in_features, second.out_features)
    shapes = [[weight.shape for weight in module.parameters()] for module in (first, second)]
    return type(first) is type(second) and first.extra_repr() == second.extra_repr() and shapes[0] == shapes[1]


def _are_table_and_head(table: nn.Module, head: nn.Module) -> bool:
    if not (isinstance(table, nn.Embedding) and isinstance(head, nn.Linear)):
        return False
    return (table.num_embeddings, table.embedding_dim) == (head.out_features, head.in_features)


def _as_role(other: str, call: Call, right: Forward, *arguments: object) -> Tensor:
    return (call.forward(other) or right)(*arguments)


def _as_layer(which: str, role: str, call: Call, right: Forward, *arguments: object) -> Tensor:
    """`which` is a block's path, or one of the `NEIGHBOURS`."""
    block = call.neighbour(which) if which in NEIGHBOURS else which
    modules = call.scene.modules
    other = modules.get(path_of(block, role)) if block and block != call.block else None
    if other is None or not _are_alike(modules[path_of(call.block, role)], other):
        return right(*arguments)
    return _forward_of(other, *arguments)


def _as_module(other: nn.Module, site: Site[nn.Module, None], *arguments: object) -> Tensor:
    return _forward_of(other, *arguments)


def _forward_of(other: nn.Module, *arguments: object) -> Tensor:
    """The other module may be on another device. Its hooks do not run."""
    moved = [brought_to(other, value) if isinstance(value, Tensor) else value for value in arguments]
    return other.forward(*moved).to(cast(Tensor, arguments[0]).device)


def _times_table(table: nn.Module, site: Site[nn.Linear, None], x: Tensor) -> Tensor:
    return F.linear(x, cast(nn.Embedding, table).weight.to(x), site.module.bias)


def _rows_of(head: nn.Module, site: Site[nn.Embedding, None], ids: Tensor) -> Tensor:
    return F.embedding(ids, cast(nn.Linear, head).weight.to(ids.device)).double()
