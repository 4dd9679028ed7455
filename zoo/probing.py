"""Reads from a running model the values that the plots draw."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from refzoo.loaders.wrappers import unwrapped_tree
from refzoo.models import Decoder, ModelModule
from refzoo.models.parts import Stack
from refzoo.ops import Attention, Mixer
from refzoo.ops.errors import RefzooError, require

from .classifying.classifying import ClassifierModel
from .decision.answering import DecisionModel
from .decision.questions import parse_question, parse_request
from .embedding.embedding import EmbeddingModel
from .exploring.readers import one_row, reader_of
from .hooks import callable_modules, hooked
from .model import AnyModel
from .pooled import FromLanguageModel, PooledModel
from .text.language import LanguageModel, Prompt

Kind = TypeVar("Kind", bound=AnyModel)


def eager_model(model: object, kind: type[Kind]) -> Kind:
    """The model without PyTorch's wrappers, since a compiled module can skip a hook."""
    if kind is LanguageModel and isinstance(model, FromLanguageModel):
        model = model.language_model
    if not isinstance(model, kind):
        raise RefzooError(f"this plot needs a model from refzoo.load whose task is {kind.task}")
    eager = copy.copy(model)
    eager.module = cast(ModelModule, unwrapped_tree(model.module))
    return eager


class Reading(NamedTuple):
    """A text backbone, and the tokens that it is to read."""

    backbone: Decoder
    ids: list[int]
    tokens: list[str]
    device: torch.device
    read_rows: Mapping[int, str] = {}  # the tokens that a decision head reads, each with what it stands for

    @torch.no_grad()
    def run(self) -> None:
        states = self.backbone(torch.tensor([self.ids], device=self.device))
        require(states.isfinite().all(), "the model's states are not finite; check its weights and its dtype")


def reading(model: object, prompt: Prompt | Mapping[str, object]) -> Reading:
    """For a language model or a model with a pooled head; or for a decision model, and a request with one question."""
    if isinstance(model, DecisionModel):
        decider = eager_model(model, DecisionModel)
        row = one_row(reader_of(decider), prompt)
        (question,) = parse_request(prompt).questions.values()
        names = dict(zip(row.option_rows, parse_question(question).options, strict=True)) | {
            len(row.ids) - 1: "(query)"
        }
        return Reading(decider.module.model, list(row.ids), decider.tokenizer.pieces(row.ids), decider.device, names)
    prompt = cast(Prompt, prompt)
    if isinstance(model, PooledModel):
        pooled = eager_model(model, type(model))
        ids = _pooled_ids(pooled, prompt)
        return Reading(pooled.module.model, ids, pooled.tokenizer.pieces(ids), pooled.device)
    language = eager_model(model, LanguageModel)
    ids = language.prompt_ids(prompt)
    return Reading(language.module.model, ids, language.tokenizer.pieces(ids), language.device)


def _pooled_ids(model: AnyModel, prompt: Prompt) -> list[int]:
    """A reranker's row has two texts, so one text is taken to be the whole row."""
    assert isinstance(model, PooledModel)
    if isinstance(prompt, str):
        if isinstance(model, EmbeddingModel | ClassifierModel):
            return model.input_ids(prompt)
        return model.text_ids(prompt, add_special_tokens=False)
    return model.checked_ids(prompt)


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
