"""Reads from a running model the values that the plots draw."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar, cast

from torch import Tensor, nn

from refzoo.loaders.wrappers import unwrapped_tree
from refzoo.models import ModelModule
from refzoo.models.parts import Stack
from refzoo.ops import Attention, Mixer
from refzoo.ops.errors import RefzooError, require

from .hooks import callable_modules, hooked
from .model import AnyModel

Kind = TypeVar("Kind", bound=AnyModel)


def eager_model(model: object, kind: type[Kind]) -> Kind:
    """The model without PyTorch's wrappers, since a compiled module can skip a hook."""
    if not isinstance(model, kind):
        raise RefzooError(f"this plot needs a {kind.task} model from refzoo.load")
    eager = copy.copy(model)
    eager.module = cast(ModelModule, unwrapped_tree(model.module))
    return eager


@contextmanager
def recording(root: nn.Module, parts: Iterable[nn.Module]) -> Iterator[list[Tensor]]:
    """The outputs of `parts` in the order of their calls, for the first row of the batch."""
    watched = set(parts)
    paths = [path for path, part in callable_modules(root).items() if part in watched]
    outputs: list[Tensor] = []

    def record(path: str, output: Tensor) -> None:
        outputs.append(output[0].detach().clone())

    with hooked(root, paths, record):
        yield outputs


class LayerAttention(NamedTuple):
    """The attention of one layer. The same module may also run at other places in the stack."""

    layer: int
    probs: nn.Module
    places: list[int]

    def own(self, calls: list[Tensor]) -> list[Tensor]:
        """Of all the calls of `probs`, this layer's: one [H, T, S] for each pass."""
        return calls[self.places.index(self.layer) :: len(self.places)]


def attention_of(stack: Stack, layer: int, cross: bool = False) -> LayerAttention:
    """Cross-attention is the one outside the block's mixer: it does not mix the sequence's own tokens."""
    count = len(stack.layers)
    require(type(layer) is int and -count <= layer < count, f"layer must be from 0 to {count - 1}")
    layer %= count
    by_layer = [_attentions(block, cross) for block in stack.layers]
    found = by_layer[layer]
    if not found:
        others = ", ".join(str(index) for index, attentions in enumerate(by_layer) if attentions)
        raise RefzooError(f"layer {layer} has no attention to plot; the layers that have are: {others or 'none'}")
    require(len(found) == 1, f"layer {layer} has {len(found)} attentions; read the one you mean with refzoo.capture")
    places = [index for index, attentions in enumerate(by_layer) if found[0] in attentions]
    return LayerAttention(layer, found[0].probs, places)


def _attentions(block: nn.Module, cross: bool) -> list[Attention]:
    found = [part for part in block.modules() if isinstance(part, Attention)]
    if not cross:
        return found
    mixing = {part for mixer in block.modules() if isinstance(mixer, Mixer) for part in mixer.modules()}
    return [attention for attention in found if attention not in mixing]


def of_head(probs: Tensor, head: int | None) -> tuple[Tensor, str]:
    """[H, T, S] to one head's [T, S] or the mean of all, with the words for a title."""
    if head is None:
        return probs.mean(0), "mean of the heads"
    is_a_head = type(head) is int and 0 <= head < len(probs)
    require(is_a_head, f"head must be from 0 to {len(probs) - 1}, or None for their mean")
    return probs[head], f"head {head}"
