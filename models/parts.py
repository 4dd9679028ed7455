"""What modules declare about themselves, so that code outside `models/` need not guess it."""

from collections.abc import Sequence
from itertools import chain

from torch import Tensor, nn

from refzoo.ops import KVCache, LayerState, Mixer
from refzoo.ops.errors import RefzooError, require
from refzoo.ops.experts import ExpertList


class Float32Part(nn.Module):
    """A part that is loaded dense and in float32, beside a backbone that is packed or in half precision."""


class Stack(nn.Module):
    """A module that runs the blocks in `layers` one after another, on the residual stream [B, T, D]."""

    layers: nn.ModuleList


class CausalStack(Stack):
    """A stack in which a token reaches only later ones, so that it can go on from a cache.

    A state belongs to a place in `layers`, so a block that stands there twice has two.
    """

    norm: nn.Module  # after the last block

    @property
    def obeys_masks(self) -> bool:
        """Whether a mask can keep branches apart. If not, each branch must start from a copy of the cache."""
        return all(mixer.obeys_masks for mixer in _mixers(self))

    def new_cache(self, batch: int, capacity: int, static: bool = False) -> KVCache:
        # A matrix may be stored in another type than the residual stream's, but a norm never is.
        like = next(chain(self.norm.parameters(), self.parameters()))
        states = []
        for index, block in enumerate(self.layers):
            mixers = _mixers(block)
            require(len(mixers) <= 1, f"layer {index} has several mixers; give each its own place in `layers`")
            states.append(mixers[0].new_state(batch, capacity, like.dtype) if mixers else None)
        return KVCache.of_states(states, batch, capacity, like.device, static)

    def states(self, cache: KVCache | None) -> Sequence[LayerState | None]:
        """One for each block."""
        if cache is None:
            return [None] * len(self.layers)
        sizes = f"the cache is for {len(cache.states)} layers, and the model has {len(self.layers)}"
        require(len(cache.states) >= len(self.layers), f"{sizes}; make it with the module's new_cache")
        return cache.states[: len(self.layers)]


def token_grid(ids: Tensor, width: int) -> Tensor:
    """A tensor [B, T] with an entry for each token, from ids or from embeddings [B, T, width]."""
    if not ids.is_floating_point():
        return ids
    if ids.ndim != 3 or ids.shape[-1] != width:
        raise RefzooError(f"ids are whole numbers, and embeddings [batch, tokens, {width}], not {list(ids.shape)}")
    return ids[..., 0]


def _mixers(module: nn.Module) -> list[Mixer]:
    return [part for part in module.modules() if isinstance(part, Mixer)]


def blocks_of(root: nn.Module) -> dict[str, nn.Module]:
    """The blocks of every stack in `root`, by path."""
    blocks = {block for stack in root.modules() if isinstance(stack, Stack) for block in stack.layers}
    return {path: module for path, module in root.named_modules() if module in blocks}


def movable_parts(root: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The modules that can each be on a device of their own, by path and in the order in which they run.

    They are the blocks, the experts within a block, and whatever else has weights and stands beside a stack's blocks.
    """
    parts: dict[str, nn.Module] = {}
    for name, child in root.named_children():
        path = prefix + name
        if isinstance(root, Stack) and child is root.layers:
            for number, block in child.named_children():
                parts |= {f"{path}.{number}": block, **_expert_lists(block, f"{path}.{number}")}
        elif any(isinstance(inner, Stack) for inner in child.modules()):
            parts |= movable_parts(child, f"{path}.")
        elif next(child.parameters(), None) is not None:
            parts[path] = child
    return parts


def _expert_lists(module: nn.Module, path: str) -> dict[str, nn.Module]:
    """It does not look inside them, since a model has thousands of experts."""
    if isinstance(module, ExpertList):
        return {path: module}
    lists: dict[str, nn.Module] = {}
    for name, child in module.named_children():
        lists |= _expert_lists(child, f"{path}.{name}")
    return lists
