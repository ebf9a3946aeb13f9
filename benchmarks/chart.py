"""Draws the README's chart from what the `headline` benchmark has measured."""

import json
import statistics
from collections.abc import Iterator
from pathlib import Path

MEASURED = Path(__file__).with_name("measured")
CHART = Path(__file__).parents[1] / "docs/pull-requests.svg"
_LABELS = {"pytest": "pytest", "xdist": "xdist, caches by hand", "ci-toolkit": "ci-toolkit"}
_COLOURS = {"pytest": "#b6bcc4", "xdist": "#8c959f", "ci-toolkit": "#54aeff"}
_LEFT, _LONGEST, _ROW, _PROJECT, _TOP = 170, 400, 24, 112, 36


def chart() -> str:
    files = sorted(MEASURED.glob("*.json"))
    shapes = [
        shape
        for number, file in enumerate(files)
        for shape in _project(file.stem, json.loads(file.read_text()), _TOP + number * _PROJECT)
    ]
    title = (
        "The time of a pull request on a fresh runner. A bar is the mean, and a dot is one commit."
    )
    size = f'width="660" height="{_TOP + len(files) * _PROJECT}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" '
            'font-size="13" fill="#1f2328">',
            f'<rect {size} fill="#fff"/>',
            f'<text x="12" y="22">{title}</text>',
            *shapes,
            "</svg>\n",
        ]
    )


def _project(name: str, times: dict[str, list[float]], top: int) -> Iterator[str]:
    scale = _LONGEST / max(map(max, times.values()))
    yield f'<text x="12" y="{top + 16}" font-weight="bold">{name}</text>'
    for row, (contender, seconds) in enumerate(times.items(), 1):
        y, mean = top + row * _ROW, statistics.mean(seconds)
        yield f'<text x="{_LEFT - 10}" y="{y + 14}" text-anchor="end">{_LABELS[contender]}</text>'
        bar = f'x="{_LEFT}" y="{y}" width="{mean * scale:.0f}" height="18"'
        yield f'<rect {bar} fill="{_COLOURS[contender]}"/>'
        for one in seconds:
            yield f'<circle cx="{_LEFT + one * scale:.0f}" cy="{y + 9}" r="2.5" opacity=".45"/>'
        figure = f"{mean:.{0 if mean >= 20 else 1}f} s"
        yield f'<text x="{_LEFT + _LONGEST + 70}" y="{y + 14}" text-anchor="end">{figure}</text>'


if __name__ == "__main__":
    CHART.write_text(chart())
