"""Plots of the outputs of decision models, embedders, rerankers and classifiers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from refzoo.arguments import require_list
from refzoo.decision.answering import DecisionModel
from refzoo.decision.explaining import logit_terms
from refzoo.decision.questions import Payload, parse_question
from refzoo.model import AnyModel
from refzoo.ops.errors import require
from refzoo.pooled.classifying import ClassifierModel
from refzoo.pooled.embedding import EmbeddingModel
from refzoo.pooled.pooled_model import Texts
from refzoo.pooled.reranking import RerankModel

from .drawing import ROW, as_array, axes_or_new, heat_map, label_ticks
from .probing import eager_model

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_WRITTEN = 12  # rows or columns of a grid whose cells have room for their values
TERM_LABELS = {"mlp": "MLP", "bias": "score bias"}


def decision_terms(model: AnyModel, state: Payload, question: Mapping[str, Any], ax: Axes | None = None) -> Axes:
    """The terms of each option's logit as it is answered, less their means, which the softmax ignores."""
    model = eager_model(model, DecisionModel)
    (row,) = model.rows(state, {"question": question}).values()
    parsed = parse_question(question, model.config.max_options)
    terms = {name: as_array(values) for name, values in logit_terms(model.module, parsed, row).items()}
    terms = {name: values - values.mean() for name, values in terms.items() if name != "bias" or values.any()}
    keys = list(parsed.options)

    ax = axes_or_new(ax, height=1.5 + len(terms) * ROW * len(keys))
    places = np.arange(len(keys))
    thickness = 0.8 / len(terms)
    for number, (name, values) in enumerate(terms.items()):
        offset = (number + 0.5) * thickness - 0.4
        ax.barh(places + offset, values, thickness, label=TERM_LABELS.get(name, name))
    ax.plot(sum(terms.values()), places, "kD", label="sum")
    ax.axvline(0, color="grey", linewidth=0.8)
    label_ticks(ax.yaxis, keys)
    ax.yaxis.set_inverted(True)
    ax.set(title="The terms of each option's logit", xlabel="logit, less the mean of the options")
    ax.legend()
    return ax


def similarity(
    model: AnyModel, texts: Texts, queries: Texts | None = None, prompt_name: str | None = None, ax: Axes | None = None
) -> Axes:
    """The cosine of each query with each text, or of the texts with each other. `prompt_name` is for the rows."""
    model = eager_model(model, EmbeddingModel)
    columns = _listed(texts)
    rows = columns if queries is None else _listed(queries)
    row_vectors = normalize(model.embed(rows, prompt_name))
    cosines = row_vectors @ (row_vectors if queries is None else normalize(model.embed(columns))).T
    ax = _grid(ax, cosines, rows, columns, "cosine")
    ax.set(title="Similarity")
    return ax


def class_probabilities(model: AnyModel, texts: Texts, ax: Axes | None = None) -> Axes:
    """Each label's probability for each text."""
    model = eager_model(model, ClassifierModel)
    require(model.config.activation != "none", f"{model.name} is a regression model, and has no probabilities to plot")
    rows = _listed(texts)
    ax = _grid(ax, model.classify(rows), rows, model.labels, "probability")
    ax.set(title="Labels")
    return ax


def ranking(
    model: AnyModel, query: str, documents: Texts, instruction: str | None = None, ax: Axes | None = None
) -> Axes:
    """The documents' scores, the best at the top."""
    model = eager_model(model, RerankModel)
    listed = _listed(documents)
    logits = model.answer_logits(query, listed, instruction)
    # The logits still tell apart the documents whose probability rounds to 1.
    order = (logits[:, 0] - logits[:, 1]).argsort(descending=True, stable=True)

    ax = axes_or_new(ax, height=1.2 + 1.3 * ROW * len(listed))
    bars = ax.barh(range(len(listed)), as_array(logits.softmax(-1)[order, 0]))
    ax.bar_label(bars, fmt="%.3f", padding=3, size=8)
    label_ticks(ax.yaxis, [f"{index}: {listed[index]}" for index in order.tolist()])
    ax.yaxis.set_inverted(True)
    ax.set(title="Reranked documents", xlabel="probability of yes", xlim=(0, 1.1))
    return ax


def _listed(texts: Texts) -> list[str]:
    if isinstance(texts, str):
        return [texts]
    require_list(texts)
    listed = list(texts)
    require(listed, "this plot needs at least one text")
    return listed


def _grid(ax: Axes | None, values: Tensor, rows: Sequence[str], columns: Sequence[str], unit: str) -> Axes:
    cells = [[f"{value:.2f}" for value in row] for row in values.tolist()] if max(values.shape) <= MOST_WRITTEN else []
    return heat_map(ax, as_array(values), rows, columns, unit, cells, vmin=min(0, float(values.min())), origin="upper")
