"""Draws briskfs's speed as a multiple of its peers', on a logarithmic scale, as SVG."""

import math
from xml.sax.saxutils import escape

from . import report

LABEL_WIDTH, PLOT_WIDTH, MARGIN, LINE = 410, 440, 50, 19
FASTER, SLOWER, INK, GRID = "#2a7ab0", "#d9772b", "#222", "#ccc"


def text(x, y, words, anchor="start", weight="normal"):
    return (
        f'<text x="{x:.0f}" y="{y + 13}" text-anchor="{anchor}" font-weight="{weight}">'
        f"{escape(words)}</text>"
    )


def bars_by_section(results):
    sections = {}
    for name, result in results.items():
        for each in result["comparisons"]:
            if each["peer"]:
                bar = (f"{name}, against {each['peer']}", each["value"], each.get("at_least"))
                sections.setdefault(result["section"], []).append(bar)
    return sections


def draw(results):
    sections = bars_by_section(results)
    values = [value for bars in sections.values() for bar in bars for value in bar[1:] if value]
    lowest = math.floor(math.log10(min([0.5, *values])))
    highest = math.ceil(math.log10(max([2, *values])))

    def x_of(value):
        share = (math.log10(value) - lowest) / (highest - lowest)
        return round(LABEL_WIDTH + MARGIN + share * PLOT_WIDTH)

    top = y = 3 * LINE
    shapes = []
    for section, bars in sections.items():
        shapes.append(text(10, y, section, weight="bold"))
        y += LINE
        for label, value, target in bars:
            left, right = sorted([x_of(1), x_of(value)])
            shapes.append(text(LABEL_WIDTH, y, label, "end"))
            shapes.append(
                f'<rect x="{left}" y="{y + 2}" width="{max(right - left, 1)}" height="{LINE - 5}"'
                f' fill="{FASTER if value >= 1 else SLOWER}"/>'
            )
            if target:
                shapes.append(f'<path d="M{x_of(target)} {y}v{LINE - 1}" stroke="#000"/>')
            right = max(right, x_of(target or 1))
            shapes.append(text(right + 5, y, f"{report.number(value)}×"))
            y += LINE

    heading = "briskfs's speed as a multiple of its peer's. Right is faster; a tick is a target."
    frame = [text(10, 8, heading, weight="bold")]
    for power in range(lowest, highest + 1):
        x = x_of(10**power)
        frame.append(text(x, top - LINE, f"{10**power:g}×", "middle"))
        frame.append(f'<path d="M{x} {top}V{y}" stroke="{GRID if power else INK}"/>')

    size = f'width="{LABEL_WIDTH + PLOT_WIDTH + 2 * MARGIN}" height="{y + LINE}"'
    style = f'font-family="sans-serif" font-size="12" fill="{INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *frame, *shapes, "</svg>\n"])
