"""Draws predicted against measured values as an SVG file that needs no plotting library."""

from collections.abc import Sequence
from html import escape
from math import log
from typing import NamedTuple

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000")  # Okabe and Ito's
SIDE, MARGIN = 340, 60


class Panel(NamedTuple):
    title: str
    unit: str
    ticks: Sequence[float]  # the first and the last are the ends of both logarithmic axes
    points: Sequence[tuple[str, float, float]]  # label, measured, predicted


def scatter_svg(panels: Sequence[Panel]) -> str:
    labels = list(dict.fromkeys(label for panel in panels for label, _, _ in panel.points))
    colours = {label: COLOURS[index % len(COLOURS)] for index, label in enumerate(labels)}
    width, height = len(panels) * (SIDE + 1.5 * MARGIN), SIDE + 2 * MARGIN
    parts = [f'<rect width="{width:g}" height="{height}" fill="white"/>']
    for index, panel in enumerate(panels):
        left = MARGIN + index * (SIDE + 1.5 * MARGIN)
        parts += [f'<g transform="translate({left:g} {MARGIN - 10})">', *_panel(panel, colours), "</g>"]
    for row, (label, colour) in enumerate(colours.items()):
        y = MARGIN + 6 + 16 * row
        parts += [_dot(MARGIN + 14, y, colour), _text(MARGIN + 24, y + 4, label, "start")]
    start = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:g} {height}" font-family="sans-serif"'
    return "\n".join([f'{start} font-size="12">', *parts, "</svg>\n"])


def _panel(panel: Panel, colours: dict[str, str]) -> list[str]:
    low, high = panel.ticks[0], panel.ticks[-1]

    def at(value: float) -> float:
        return SIDE * log(value / low) / log(high / low)

    parts = []
    for tick in panel.ticks:
        x, y = at(tick), SIDE - at(tick)
        parts.append(f'<path d="M{x:.1f} 0V{SIDE}M0 {y:.1f}H{SIDE}" stroke="#e4e4e4"/>')
        parts += [_text(x, SIDE + 16, f"{tick:g}"), _text(-6, y + 4, f"{tick:g}", "end")]
    band = at(low * 1.1)
    corners = f"M0 {SIDE}V{SIDE - band:.1f}L{SIDE - band:.1f} 0H{SIDE}V{band:.1f}L{band:.1f} {SIDE}Z"
    parts.append(f'<path d="{corners}" fill="#999" opacity="0.3"/>')
    parts += [_dot(at(measured), SIDE - at(ours), colours[label]) for label, measured, ours in panel.points]
    parts += [_text(SIDE / 2, -14, panel.title), _text(SIDE / 2, SIDE + 38, f"measured, {panel.unit}")]
    return [*parts, f'<g transform="rotate(-90)">{_text(-SIDE / 2, -38, f"predicted, {panel.unit}")}</g>']


def _dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}" opacity="0.75"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
