"""Turns the benchmark's results into a Markdown table, and a chart.

python -m scripts.benchmark_report RESULTS.json [CHART.svg]
"""

from __future__ import annotations

import json
from html import escape
from pathlib import Path
from statistics import median
from typing import Any

import click

_LABELS = {
    "stock-full": "stock sweep, full, cold",
    "stock-fast": "stock sweep, fast, cold",
    "cold-4": "dgprecompile, cold, 4 cores",
    "cold-8": "dgprecompile, cold, 8 cores",
    "cold": "dgprecompile, cold, {cores} cores",
    "nvcc": "compile step: stock nvcc on every core",
    "compile": "compile step: dgprecompile",
    "floor": "compile step: the floor",
    "warm": "dgprecompile, nothing to do",
    "stock-warm": "at launch: stock sweep, warm",
    "launch": "at launch: the hook, warm",
}
# These leave out the start of the process: a server has paid for it already, and the floor is a sum.
_TIMED_INSIDE = ("floor", "stock-warm", "launch")

_BAR, _LEFT, _WIDTH = 26, 270, 420


def _rows(data: dict[str, Any]) -> dict[str, dict[str, Any]]:
    rows = {}
    for name, label in _LABELS.items():
        if runs := data["rows"].get(name):
            numbers = [key for key, value in runs[0].items() if isinstance(value, int | float)]
            row: dict[str, Any] = {key: median(run[key] for run in runs) for key in numbers}
            seconds = row["inner_seconds" if name in _TIMED_INSIDE else "wall_seconds"]
            rows[name] = {**row, "label": label.format(**data["machine"]), "seconds": seconds, "runs": len(runs)}
    return rows


def _seconds(value: float) -> str:
    return f"{value:.1f} s" if value >= 1 else f"{value:.2f} s" if value >= 0.2 else f"{value:.3f} s"


def _size(value: float) -> str:
    return f"{value / 2**30:.1f} GiB" if value >= 2**30 else f"{value / 2**20:.0f} MiB"


def table(rows: dict[str, dict[str, Any]]) -> str:
    lines = ["| | wall time | CPU time | host memory | GPU memory | kernels | runs |", "|---|--:|--:|--:|--:|--:|--:|"]
    for name, row in rows.items():
        cpu = row["cicc_seconds"] + row["ptxas_seconds"] if name == "floor" else row["cpu_seconds"]
        cells = [
            row["label"],
            _seconds(row["seconds"]),
            "" if name in ("stock-warm", "launch") else _seconds(cpu),
            "" if name in _TIMED_INSIDE else _size(row["host_bytes"]),
            _size(row["gpu_bytes"]) if row.get("gpu_bytes") else "",
            f"{row['kernels']:.0f}",
            str(row["runs"]),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(rows: dict[str, dict[str, Any]]) -> str:
    longest, height = max(row["seconds"] for row in rows.values()), _BAR * len(rows) + 16
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LEFT + _WIDTH + 80}" height="{height}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>'
    ]
    for index, row in enumerate(rows.values()):
        top, width = 8 + _BAR * index, max(1, round(_WIDTH * row["seconds"] / longest))
        colour = "#1a7f5a" if "dgprecompile" in row["label"] or "hook" in row["label"] else "#9aa0a6"
        parts.append(
            f'<text x="{_LEFT - 8}" y="{top + 17}" text-anchor="end">{escape(row["label"])}</text>'
            f'<rect x="{_LEFT}" y="{top + 3}" width="{width}" height="{_BAR - 6}" fill="{colour}"/>'
            f'<text x="{_LEFT + width + 6}" y="{top + 17}">{_seconds(row["seconds"])}</text>'
        )
    return "\n".join([*parts, "</svg>\n"])


@click.command(help=__doc__)
@click.argument("results", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("picture", required=False, type=click.Path(dir_okay=False, path_type=Path))
def main(results: Path, picture: Path | None) -> None:
    rows = _rows(json.loads(results.read_text()))
    click.echo(table(rows))
    if picture:
        picture.write_text(chart(rows))


if __name__ == "__main__":
    main()
