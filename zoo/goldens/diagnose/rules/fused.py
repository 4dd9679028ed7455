"""Projections that a port fuses into one, and then splits in another order than it joined them."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from refzoo.goldens.candidates.names import FUSED
from refzoo.goldens.diagnose.mistakes.mistake import Mistake
from refzoo.ops import Attention

from .scene import Call, Forward, Scene

Reorder = Callable[[list[Tensor], int], list[Tensor]]  # from the right outputs and a number of groups, to the port's


def _split_by_groups(parts: list[Tensor], groups: int) -> list[Tensor]:
    """They were joined one after another, and are split as if each group had its share of all."""
    whole = torch.cat(parts, -1).unflatten(-1, (groups, -1))
    return [piece.flatten(-2) for piece in whole.split([part.shape[-1] // groups for part in parts], -1)]


def _joined_by_groups(parts: list[Tensor], groups: int) -> list[Tensor]:
    whole = torch.cat([part.unflatten(-1, (groups, -1)) for part in parts], -1).flatten(-2)
    return list(whole.split([part.shape[-1] for part in parts], -1))


REORDERS: dict[str, Reorder] = {"split": _split_by_groups, "joined": _joined_by_groups}


def other_splits(scene: Scene) -> Iterator[Mistake]:
    for block in scene.examples():
        modules = scene.roles(block)
        for parent in dict.fromkeys(role.rpartition(".")[0] for role in modules):
            for fused, names in FUSED.items():
                roles = [f"{parent}.{name}" for name in names]
                layers = [layer for role in roles if isinstance(layer := modules.get(role), nn.Linear)]
                if len(layers) == len(roles):
                    yield from _of_one(scene, block, fused, roles, [layer.out_features for layer in layers])


def _of_one(scene: Scene, block: str, fused: str, roles: list[str], widths: list[int]) -> Iterator[Mistake]:
    counts = {"row by row": min(widths), "in two shards": 2}
    for role, module in scene.roles(block).items():
        arguments = scene.arguments(block, role)
        if isinstance(module, Attention) and len(arguments) > 1 and isinstance(arguments[1], Tensor):
            counts["by key/value group"] = arguments[1].shape[2]
    for how, groups in counts.items():
        if all(width % groups == 0 for width in widths):
            for verb, reorder in REORDERS.items():
                changes = {role: partial(_part, roles, index, reorder, groups) for index, role in enumerate(roles)}
                yield scene.in_blocks(f"a fused {fused} that is {verb} {how}, and not part after part", changes)


def _part(roles: list[str], index: int, reorder: Reorder, groups: int, call: Call, right: Forward, x: Tensor) -> Tensor:
    parts = [call.rights[role](x) for role in roles]
    fits = all(part.shape[-1] % groups == 0 for part in parts)  # The groups may be those of another stack's blocks.
    return (reorder(parts, groups) if fits else parts)[index]
