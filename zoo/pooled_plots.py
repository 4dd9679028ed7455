"""Pictures of what embedders, rerankers and classifiers give. `refzoo.plots` has them too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from refzoo.ops.errors import require

from .classifying.classifying import ClassifierModel
from .classifying.reranking import RerankModel
from .drawing import ROW, as_array, axes_or_new, label_ticks, write_in_cell
from .embedding.embedding import EmbeddingModel
from .model import AnyModel
from .pooled import Texts
from .probing import eager_model

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_WRITTEN = 12  # rows or columns of a grid whose cells have room for their values


def similarity(
    model: AnyModel, texts: Texts, queries: Texts | None = None, prompt_name: str | None = None, ax: Axes | None = None
) -> Axes:
    """The cosine of each query with each text, or of the texts with each other. `prompt_name` is for the rows."""
    model = eager_model(model, EmbeddingModel)
    columns = _listed(texts)
    rows = columns if queries is None else _listed(queries)
    row_vectors = model.embed(rows, prompt_name)
    cosines = row_vectors @ (row_vectors if queries is None else model.embed(columns)).T
    ax = _grid(ax, cosines, rows, columns, "cosine", least=min(0.0, float(cosines.min())))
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
    listed = [texts] if isinstance(texts, str) else list(texts)
    require(listed, "this plot needs at least one text")
    return listed


def _grid(
    ax: Axes | None, values: Tensor, rows: Sequence[str], columns: Sequence[str], unit: str, least: float = 0.0
) -> Axes:
    """`values` [rows, columns] are shaded from `least` to 1."""
    ax = axes_or_new(ax, 3.8 + 0.6 * len(columns), 2 + 1.5 * ROW * len(rows))
    image = ax.imshow(as_array(values), cmap="Blues", vmin=least, vmax=1, aspect="auto")
    if max(values.shape) <= MOST_WRITTEN:
        for row, in_row in enumerate(values.tolist()):
            for column, value in enumerate(in_row):
                write_in_cell(ax, column, row, f"{value:.2f}", (value - least) / (1 - least))
    label_ticks(ax.xaxis, columns, rotation=90)
    label_ticks(ax.yaxis, rows)
    ax.figure.colorbar(image, ax=ax, label=unit)
    return ax
