"""Reads from a running model the values that the plots draw."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from refzoo.decision.answering import QuestionRow
from refzoo.model import AnyModel, eager
from refzoo.models import Decoder
from refzoo.models.parts import Stack
from refzoo.ops import Attention, Mixer
from refzoo.ops.errors import RefzooError, require
from refzoo.patterns import OWN_MODULES, callable_modules
from refzoo.pooled.reranking import RerankModel
from refzoo.watching import hooked

Kind = TypeVar("Kind", bound=AnyModel)


def eager_model(model: object, kind: type[Kind]) -> Kind:
    """For a plot that takes one kind of model."""
    if not isinstance(model, kind):
        raise RefzooError(f"this plot needs a model from refzoo.load whose task is {kind.task}")
    return eager(model)


class Reading(NamedTuple):
    """A text backbone, and the tokens that it is to read."""

    backbone: Decoder
    ids: list[int]
    tokens: list[str]
    device: torch.device
    read_rows: Mapping[int, str]  # the tokens that a decision head reads, each with what it stands for

    @torch.no_grad()
    def run(self) -> None:
        states = self.backbone(torch.tensor([self.ids], device=self.device))
        require(states.isfinite().all(), "the model's states are not finite; check its weights and its dtype")


def reading(model: AnyModel, prompt: object) -> Reading:
    """`prompt` is one input of `activations`. A reranker also takes one text, as its whole row."""
    model = eager(model)
    backbone = model.module.model
    if not isinstance(backbone, Decoder):
        raise RefzooError("this plot needs a model from refzoo.load that reads text")
    if isinstance(model, RerankModel) and isinstance(prompt, str):
        prompt = model.text_ids(prompt, add_special_tokens=False)
    row = model.one_row(prompt)
    names = {}
    if isinstance(row, QuestionRow):
        names = dict(zip(row.option_rows, row.question.options, strict=True))
        names[len(row.ids) - 1] = "(query)"
    return Reading(backbone, list(row.ids), model.tokenizer.pieces(row.ids), model.device, names)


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


def attention_of(stack: Stack, layer: int, cross: bool = False) -> tuple[int, Attention]:
    """The layer's number from 0, and its attention. Cross-attention is the one outside the block's mixer."""
    count = len(stack.layers)
    require(type(layer) is int and -count <= layer < count, f"layer must be from 0 to {count - 1}")
    layer %= count
    by_layer = [_attentions(block, cross) for block in stack.layers]
    found = by_layer[layer]
    others = ", ".join(str(index) for index, attentions in enumerate(by_layer) if attentions)
    require(found, f"layer {layer} has no attention to plot; the layers that have are: {others or 'none'}")
    require(len(found) == 1, f"layer {layer} has {len(found)} attentions; read the one you mean with refzoo.capture")
    require(by_layer.count(found) == 1, f"layer {layer} shares its attention with another layer; {OWN_MODULES}")
    return layer, found[0]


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
