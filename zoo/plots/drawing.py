"""What the plots share: new axes, heat maps, and labels that keep a user's text as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from refzoo.display.showing import shorten
from refzoo.loaders.extras import require_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

ROW = 0.27  # inches for a line of labels
CELL = 0.85  # inches for a column whose cells have text
LONGEST_SIDE = 16  # inches
LONGEST_LABEL = 24  # characters


def axes_or_new(ax: Axes | None, width: float = 7, height: float = 3.5) -> Axes:
    if ax is not None:
        return ax
    require_extra("notebooks", "plotting")
    from matplotlib import pyplot

    size = (min(width, LONGEST_SIDE), min(height, LONGEST_SIDE))
    _, ax = pyplot.subplots(figsize=size, layout="constrained", facecolor="white")
    return ax


def readable(text: str) -> str:
    """Short, and with signs for the white space that would not show."""
    if not text.strip(" "):
        text = text.replace(" ", "␣")
    return shorten(text.replace("\n", "↵").replace("\t", "⇥"), LONGEST_LABEL)


def label_ticks(axis: Axis, texts: Sequence[str], **style: float) -> None:
    """`parse_math` is off wherever a user's text is drawn, so that dollar signs stay dollar signs."""
    labels = [readable(text) for text in texts]
    axis.set_ticks(range(len(texts)), labels=labels, minor=False, parse_math=False, **style)


def heat_map(
    ax: Axes | None,
    values: np.ndarray,
    rows: Sequence[str],
    columns: Sequence[str],
    unit: str,
    cells: Sequence[Sequence[str]] = (),
    **style: Any,
) -> Axes:
    """`values` [rows, columns] are shaded from 0 to 1, unless `style` says otherwise. `cells` are written on them."""
    ax = axes_or_new(ax, 3.5 + (CELL if cells else ROW) * len(columns), 2 + ROW * len(rows))
    style = {"cmap": "Blues", "vmin": 0, "vmax": 1, "aspect": "auto", "origin": "lower", **style}
    image = ax.imshow(values, **style)
    shades = np.asarray(image.norm(values))
    for row, texts in enumerate(cells):
        for column, text in enumerate(texts):
            colour = "white" if shades[row, column] > 0.55 else "black"
            shown = shorten(readable(text), 11)
            ax.text(column, row, shown, ha="center", va="center", size=8, color=colour, parse_math=False)
    is_crowded = max(map(len, columns)) > (8 if cells else 2)
    label_ticks(ax.xaxis, columns, rotation=90 if is_crowded else 0, size=min(10, 800 / len(columns)))
    label_ticks(ax.yaxis, rows)
    ax.figure.colorbar(image, ax=ax, label=unit)
    return ax


def legend_beside(ax: Axes) -> None:
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))


def as_array(values: Tensor) -> np.ndarray:
    return values.detach().float().cpu().numpy()
