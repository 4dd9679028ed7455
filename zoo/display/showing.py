"""How results show themselves: as HTML in a notebook, and as tables in a terminal.

Everything that goes in is escaped, unless it is `Markup` from here. Colours are translucent and text
inherits its own, so one style serves light and dark themes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

from markupsafe import Markup

from .terminal import inert, inert_line

BLUE = "rgba(66,133,244,.35)"
ORANGE = "rgba(245,160,30,.35)"
RED = "rgba(230,60,60,.35)"
GREEN = "rgba(40,170,90,.35)"
GREY = "rgba(128,128,128,.35)"
DARKEST = 0.7  # Text of either theme can still be read on it.
ITEMS_SHOWN = 16  # of a list
COLUMN_GAP = "  "
_CELL = (
    f"text-align:left;vertical-align:top;white-space:pre-wrap;padding:2px 12px 2px 4px;border-bottom:1px solid {GREY}"
)


class Shown:
    """A result that shows itself in a notebook."""

    def _html(self) -> str:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        # The classes keep MathJax from reading a user's dollar signs as a formula.
        frame = Markup('<div class="tex2jax_ignore mathjax_ignore" style="line-height:1.5">{}</div>')
        return str(frame.format(self._html()))


class Report(Shown, dict[str, Any]):
    """A result that is a dict, and so serialises as JSON. Its keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return f"{value:.4g}"
    if type(value) is int:
        return f"{value:,}"
    if isinstance(value, list | tuple):
        shown = ", ".join(map(as_text, value[:ITEMS_SHOWN]))
        return shown if len(value) <= ITEMS_SHOWN else f"{shown}, … ({len(value):,} in all)"
    if isinstance(value, Mapping):
        return _pairs_as_text(value.items())
    # A dataclass that turns its `repr` off has too much inside to list.
    if is_dataclass(value) and value.__dataclass_params__.repr:  # type: ignore[union-attr]
        return _pairs_as_text(vars(value).items())
    return str(value)


def _pairs_as_text(pairs: Iterable[tuple[object, object]]) -> str:
    parts = []
    for key, item in pairs:
        if item is not None:
            text = as_text(item)
            parts.append(f"{key} ({text})" if ", " in text else f"{key} {text}")
    return ", ".join(parts) or "none"


def shorten(text: str, length: int = 60) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def join(parts: Iterable[str]) -> Markup:
    return Markup("").join(parts)


def heading(text: str) -> Markup:
    return Markup('<div style="font-weight:600;margin:6px 0 2px">{}</div>').format(text)


def note(text: str) -> Markup:
    return Markup('<div style="opacity:.75;white-space:pre-wrap">{}</div>').format(text)


def chip(text: str, colour: str = GREY, title: object = "") -> Markup:
    style = f"background:{colour};border-radius:3px;padding:1px 2px;margin-right:1px;white-space:pre-wrap"
    return Markup('<span style="{}" title="{}">{}</span>').format(style, title, text)


def shade(colour: str, strength: float) -> str:
    """One of the colours above, from clear at 0 to its darkest at 1."""
    hue, _, _ = colour.rpartition(",")
    return f"{hue},{DARKEST * min(max(strength, 0), 1):.2f})"


def bar(share: float, colour: str = BLUE) -> Markup:
    style = f"display:inline-block;vertical-align:middle;height:.9em;width:{200 * share:.0f}px;background:{colour}"
    return Markup('<span style="{}"></span> {}').format(style, f"{share:.3f}")


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> Markup:
    lines = [_table_row("td", row) for row in rows]
    if header:
        lines.insert(0, _table_row("th", header))
    frame = Markup('<table style="border-collapse:collapse;margin:0 0 6px;table-layout:auto">{}</table>')
    return frame.format(join(lines))


def _table_row(tag: str, values: Sequence[object]) -> Markup:
    cell = Markup(f'<{tag} style="{_CELL}">{{}}</{tag}>')
    return Markup("<tr>{}</tr>").format(join(cell.format(as_text(value)) for value in values))


def facts(title: str, values: Mapping[str, object]) -> Markup:
    return heading(title) + table((key, value) for key, value in values.items() if value is not None)


def text_table(rows: Iterable[Sequence[object]]) -> str:
    """A table for a terminal. Only the last column may hold several lines, and they stay in that column."""
    texts = [[as_text(value) for value in row] for row in rows]
    starts = [[inert_line(text) for text in row[:-1]] for row in texts]
    widths = [max(map(len, column)) for column in zip(*starts, strict=True)]
    lines = []
    for start, row in zip(starts, texts, strict=True):
        padded = "".join(text.ljust(width) + COLUMN_GAP for text, width in zip(start, widths, strict=True))
        last = inert(row[-1]).replace("\n", "\n" + " " * len(padded))
        lines.append((padded + last).rstrip())
    return "\n".join(lines)
