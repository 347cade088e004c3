"""Draws throughput against streams, from the first table of docs/operating/performance.md."""

import math
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs/operating/performance.md"
LEFT, TOP, WIDTH, HEIGHT = 70, 40, 600, 300  # of the plot, in pixels
GRID = 2000  # tokens per second between its lines
COLOURS = "#d9731a", "#2f6db5", "#3d8f5f", "#8a8f98", "#8d5bb0"


def curves(page):
    """By engine: its tokens per second by streams. An empty cell was not measured."""
    table = next(block for block in page.split("\n\n") if block.startswith("| Streams"))
    header, _, *rows = (line.split("|")[1:-1] for line in table.splitlines())
    found = {
        name.strip(): {
            int(streams): float(rate.replace(",", ""))
            for streams, rate in zip(header[1:], rates, strict=True)
            if streams.strip().isdigit() and rate.strip()
        }
        for name, *rates in rows
    }
    return {name: rates for name, rates in found.items() if len(rates) > 1}


def text(x, y, words, anchor="middle", colour="black"):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def shapes(engines):
    counts = sorted(set().union(*engines.values()))
    most = math.ceil(max(max(rates.values()) for rates in engines.values()) / GRID) * GRID

    def x(streams):
        return LEFT + round(WIDTH * math.log(streams, counts[-1]))

    def y(rate):
        return TOP + round(HEIGHT * (1 - rate / most))

    yield '<rect width="100%" height="100%" fill="white"/>'
    yield text(LEFT, TOP - 16, "Tokens per second over all streams", "start")
    yield text(LEFT + WIDTH // 2, y(0) + 44, "Streams")
    for rate in range(0, most + 1, GRID):
        yield f'<path d="M{LEFT} {y(rate)}h{WIDTH}" stroke="#e3e3e3"/>'
        yield text(LEFT - 10, y(rate) + 5, f"{rate:,}", "end")
    for streams in counts:
        yield text(x(streams), y(0) + 22, streams)
    for index, (name, rates) in enumerate(engines.items()):
        colour, points = COLOURS[index], [(x(streams), y(rate)) for streams, rate in rates.items()]
        line = " ".join(f"{left},{top}" for left, top in points)
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2.5"/>'
        for left, top in points:
            yield f'<circle cx="{left}" cy="{top}" r="4" fill="{colour}"/>'
        yield text(LEFT + 12, TOP + 20 * (index + 1), f"● {name}", "start", colour)


def main():
    size = f'width="{LEFT + WIDTH + 30}" height="{TOP + HEIGHT + 56}"'
    font = 'font-family="sans-serif" font-size="14"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    drawn = shapes(curves(PAGE.read_text("utf-8")))
    PAGE.with_suffix(".svg").write_text("\n".join([opening, *drawn, "</svg>\n"]), "utf-8")


if __name__ == "__main__":
    main()
