"""HTML and SVG from nested calls. Every plain string is escaped, so a user's text stays text."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from html import escape

WIDTH = 960  # of every drawing, in its own units


class Markup(str):
    """Text that is markup already."""

    __slots__ = ()


def tag(name: str, *children: str, **attributes: str | float) -> Markup:
    """In an attribute's name, a trailing underscore is dropped and the others become hyphens."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(value) if isinstance(value, str) else round(value, 2)}"'
        for key, value in attributes.items()
    )
    inside = "".join(child if isinstance(child, Markup) else escape(child) for child in children)
    return Markup(f"<{name}{pairs}>{inside}</{name}>")


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def table(rows: Sequence[Sequence[str]], numbers: Container[str] = ()) -> Markup:
    """The first row is the header, and `numbers` names the columns to align right. Empty columns are left out."""
    kept = [at for at in range(len(rows[0])) if any(row[at] for row in rows[1:])]

    def line(cell: str, row: Sequence[str]) -> Markup:
        return tag("tr", *(tag(cell, row[at], class_="number" if rows[0][at] in numbers else "") for at in kept))

    body = tag("tbody", *(line("td", row) for row in rows[1:]))
    return tag("div", tag("table", tag("thead", line("th", rows[0])), body), class_="wide")


def figure(title: str, drawing: Iterable[Markup], height: float, legend: Iterable[tuple[str, str]] = ()) -> Markup:
    """A drawing of the page's width. `legend` pairs the class of a colour with its meaning."""
    keys = (tag("span", tag("i", class_=colour), meaning) for colour, meaning in legend)
    svg = tag("svg", *drawing, viewBox=f"0 0 {WIDTH} {height:.0f}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", tag("b", title), *keys), tag("div", svg, class_="wide"))
