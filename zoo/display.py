"""Pieces of HTML for notebooks. Everything that goes in is escaped, unless it is `Markup` from here.

Colours are translucent and text inherits its own, so one style serves light and dark themes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

from markupsafe import Markup

BLUE, ORANGE, RED, GREEN, GREY = (
    f"rgba({rgb},.35)" for rgb in ("66,133,244", "245,160,30", "230,60,60", "40,170,90", "128,128,128")
)
_CELL = f"text-align:left;vertical-align:top;padding:2px 12px 2px 4px;border-bottom:1px solid {GREY}"


class Shown:
    """A result that shows itself in a notebook."""

    def _html(self) -> str:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        # The classes keep MathJax from reading a user's dollar signs as a formula.
        return str(
            Markup('<div class="tex2jax_ignore mathjax_ignore" style="line-height:1.5">{}</div>').format(self._html())
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


class Report(Shown, dict[str, Any]):
    """A result that is a dict, and so serialises as JSON. Its keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def as_text(value: Any) -> str:
    if is_dataclass(value) and not isinstance(value, type) and type(value).__dataclass_params__.repr:  # type: ignore[attr-defined]
        value = vars(value)
    if isinstance(value, Mapping):
        parts = {key: as_text(item) for key, item in value.items() if item is not None}
        return ", ".join(f"{key} {f'({text})' if ', ' in text else text}" for key, text in parts.items()) or "none"
    if isinstance(value, list | tuple):
        return ", ".join(map(as_text, value[:16])) + f", … ({len(value):,} in all)" * (len(value) > 16)
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else f"{value:,}" if type(value) is int else str(value)


def shorten(text: str, length: int = 60) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def join(parts: Iterable[Any]) -> Markup:
    return Markup("").join(parts)


def heading(text: str) -> Markup:
    return Markup('<div style="font-weight:600;margin:6px 0 2px">{}</div>').format(text)


def note(text: str) -> Markup:
    return Markup('<div style="opacity:.75;white-space:pre-wrap">{}</div>').format(text)


def chip(text: str, colour: str = GREY, title: object = "") -> Markup:
    style = f"background:{colour};border-radius:3px;padding:1px 2px;margin-right:1px;white-space:pre-wrap"
    return Markup('<span style="{}" title="{}">{}</span>').format(style, title, text)


def bar(share: float, colour: str = BLUE) -> Markup:
    style = f"display:inline-block;vertical-align:middle;height:.9em;width:{200 * share:.0f}px;background:{colour}"
    return Markup('<span style="{}"></span> {}').format(style, f"{share:.3f}")


def table(rows: Iterable[Sequence[Any]], header: Sequence[str] = ()) -> Markup:
    def line(tag: str, cells: Sequence[Any]) -> Markup:
        cell = Markup(f'<{tag} style="{_CELL}">{{}}</{tag}>')
        return Markup("<tr>{}</tr>").format(join(cell.format(as_text(value)) for value in cells))

    lines = [line("th", header)] * bool(header) + [line("td", row) for row in rows]
    return Markup('<table style="border-collapse:collapse;margin:0 0 6px;table-layout:auto">{}</table>').format(
        join(lines)
    )


def facts(title: str, values: Mapping[str, Any]) -> Markup:
    return heading(title) + table((key, value) for key, value in values.items() if value is not None)


def text_table(rows: Iterable[Sequence[Any]]) -> str:
    """The same for a terminal."""
    cells = [[as_text(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
