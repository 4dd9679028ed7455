"""What the plots share: new axes, and labels that keep a user's text as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from refzoo.loaders.extras import require_extra

from .display import shorten

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

ROW = 0.27  # inches for a line of labels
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


def write_in_cell(ax: Axes, column: int, row: int, text: str, shade: float) -> None:
    """`shade` is the cell's colour, from 0 for the lightest to 1."""
    colour = "white" if shade > 0.55 else "black"
    ax.text(column, row, shorten(readable(text), 11), ha="center", va="center", size=8, color=colour, parse_math=False)


def legend_beside(ax: Axes) -> None:
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))


def as_array(values: Tensor) -> np.ndarray:
    return values.detach().float().cpu().numpy()
