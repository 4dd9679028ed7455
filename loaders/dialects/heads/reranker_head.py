"""A reranker's two rows, from a file that holds a language model or a classifier."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from refzoo.loaders.checkpoint import Checkpoint, Weights
from refzoo.loaders.containers.stored import ChosenRows, Stored
from refzoo.models import ClassifierConfig, RerankerConfig
from refzoo.models.reranker import ANSWERS
from refzoo.ops.errors import RefzooError, require

from .pooled import backbone_in, without_head


def answer_ids(token_id: Callable[[str], int | None]) -> tuple[int, int]:
    yes, no = map(token_id, ANSWERS)
    if yes is None or no is None:
        raise RefzooError('a reranker answers with the tokens "yes" and "no", and this vocabulary lacks one')
    return yes, no


def from_language_model(below: Checkpoint, config: RerankerConfig, ids: tuple[int, ...]) -> Checkpoint:
    """`ids` are those of yes and no, or that of yes alone."""

    def weights() -> Weights:
        whole = below.weights()
        head_name = whole.row("lm_head.weight").name
        head = whole.tensors.get(head_name)
        if head is None and backbone_in(below).tie_word_embeddings:
            head = whole.tensors.get(whole.row("model.embed_tokens.weight").name)
        if head is None:
            raise RefzooError(f"the tensor {head_name} is missing; a reranker needs its rows for yes and no")
        kept = without_head(whole, "the language head, but for two rows")
        score = {whole.row("score.weight").name: _answer_rows(head, ids)}
        return kept._replace(tensors=kept.tensors | score)

    return replace(below, config=config, weights=weights)


def from_classifier(below: Checkpoint, config: RerankerConfig) -> Checkpoint:
    assert isinstance(below.config, ClassifierConfig)
    labels = tuple(label.lower() for label in below.config.labels)
    fits = len(labels) == 1 or sorted(labels) == sorted(ANSWERS)
    require(fits, f"a reranker has one label, or yes and no, and this classifier has {', '.join(labels[:8])}")

    def weights() -> Weights:
        whole = below.weights()
        name = whole.row("score.weight").name
        head = whole.tensors.get(name)
        if head is None or head.shape[:-1] != (len(labels),):
            raise RefzooError(f"there must be a tensor {name}, with a row for each of the {len(labels)} labels")
        rows = (0,) if len(labels) == 1 else tuple(map(labels.index, ANSWERS))
        return whole._replace(tensors=whole.tensors | {name: _answer_rows(head, rows)})

    return replace(below, config=config, weights=weights)


def _answer_rows(head: Stored, rows: tuple[int, ...]) -> Stored:
    """A single row is taken to be yes − no. Beside a row of zeros, it gives the same probability."""
    if len(rows) == 1:
        return replace(ChosenRows.of(head, rows * 2), convert=_without_second_row)
    return ChosenRows.of(head, rows)


def _without_second_row(rows: Tensor) -> Tensor:
    rows[1] = 0
    return rows
