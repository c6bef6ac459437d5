"""The report as Chromium lays it out. A page of our own frames it three ways, and measures each."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html import escape, unescape

import pytest

import planner
from support.small_plans import decoder_graph

NAME = """<b id="stray">R&D's "model"</b>"""
FRAMES = {"light": "width: 1040px", "dark": "width: 1040px; color-scheme: dark", "phone": "width: 375px"}
MEASURE = """
onload = () => {
  const found = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, style = one => frame.contentWindow.getComputedStyle(one);
    const box = one => ["left", "top", "right", "bottom"].map(side => one.getBoundingClientRect()[side]);
    found[frame.id] = {
      heading: page.querySelector("h1").textContent,
      text: page.body.innerText,
      strays: page.querySelectorAll("#stray").length,
      requests: frame.contentWindow.performance.getEntriesByType("resource").length,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      paper: style(page.body).backgroundColor,
      inks: [
        ...[...page.querySelectorAll("h1, td, th, .note, .good")].map(one => style(one).color),
        ...[...page.querySelectorAll("text:not(.inside)")].map(one => style(one).fill),
      ],
      drawings: [...page.querySelectorAll("svg")].map(svg => [box(svg), [...svg.querySelectorAll("text")].map(box)]),
    };
  }
  document.body.textContent = JSON.stringify(found);
};
"""
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --dump-dom"


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    plan = planner.estimate(replace(decoder_graph(batch=8), name=NAME), "4xh100", tp=2, pp=2)
    html = escape(planner.report(replace(plan, notes=(NAME,)), seconds=60).html)
    folder = tmp_path_factory.mktemp("browser")
    framed = "".join(f'<iframe id="{name}" style="{css}" srcdoc="{html}"></iframe>' for name, css in FRAMES.items())
    (folder / "host.html").write_text(f'<meta charset="utf-8"><script>{MEASURE}</script>{framed}', "utf-8")
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [chromium, *FLAGS.split(), *as_root, f"--user-data-dir={folder}/profile", (folder / "host.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    return json.loads(unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))


def luminance(colour):
    channels = (int(part) / 255 for part in re.findall(r"\d+", colour))
    red, green, blue = (one / 12.92 if one <= 0.04045 else ((one + 0.055) / 1.055) ** 2.4 for one in channels)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def test_the_page_in_a_browser(frames):
    """One test, so that parallel workers start one browser."""
    assert luminance(frames["dark"]["paper"]) < 0.1 < 0.9 < luminance(frames["light"]["paper"])
    for frame in frames.values():
        assert frame["heading"].startswith(NAME) and frame["text"].count(NAME) == 2
        assert (frame["strays"], frame["requests"], frame["overflow"]) == (0, 0, 0)
        for ink in set(frame["inks"]):
            darker, lighter = sorted(map(luminance, (ink, frame["paper"])))
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, ink  # the contrast that WCAG asks of text
        assert len(frame["drawings"]) == 5
        for (left, top, right, bottom), labels in frame["drawings"]:
            assert labels
            for index, (x0, y0, x1, y1) in enumerate(labels):
                assert left - 2 <= x0 < x1 <= right + 2 and top - 2 <= y0 < y1 <= bottom + 2
                overlaps = [min(min(x1, b[2]) - max(x0, b[0]), min(y1, b[3]) - max(y0, b[1])) for b in labels[:index]]
                assert max(overlaps, default=0) < 3
