"""Turns either benchmark's results into Markdown tables, and a chart.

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
    "moved": "dgprecompile, after DeepGEMM has moved",
    "store": "dgprecompile, cold, from a store",
    "warm": "dgprecompile, nothing to do",
    "stock-warm": "at launch: stock sweep, warm",
    "launch": "at launch: the hook, warm",
}
_LIVE_LABELS = {
    "stock": "stock, first start",
    "first": "dgprecompile, first start",
    "second": "dgprecompile, second start",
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


def _start(runs: list[dict[str, Any]]) -> float:
    return float(median(run["seconds"] for run in runs))


def live_table(deployments: dict[str, Any]) -> str:
    lines = ["| | stock | bake | first start | second start | first ÷ second | starts |", "|---" + "|--:" * 6 + "|"]
    for name, rows in ((name, rows) for name, rows in deployments.items() if {"first", "second"} <= rows.keys()):
        times = [_seconds(_start(rows[row])) if row in rows else "" for row in ("stock", "bake", "first", "second")]
        ratio = _start(rows["first"]) / _start(rows["second"])
        lines.append(f"| {name} | {' | '.join(times)} | {ratio:.2f} | {len(rows['first'])} |")
    return "\n".join(lines)


def unprepared_table(deployments: dict[str, Any]) -> str:
    lines = ["| | first pod | second pod | second start |", "|---" + "|--:" * 3 + "|"]
    for name, rows in deployments.items():
        if {"cold", "second"} <= rows.keys():
            second, pods = _start(rows["second"]), (_start(rows[row]) if row in rows else 0 for row in ("cold", "pod"))
            cells = [f"{_seconds(pod)} ({pod / second:.2f} times)" if pod else "" for pod in pods]
            lines.append(f"| {name} | {' | '.join(cells)} | {_seconds(second)} |")
    return "\n".join(lines)


def _live_bars(deployments: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Of each deployment that has a stock start, under the first word of its name."""
    return {
        f"{name}, {row}": {"label": f"{name.split()[0]}: {label}", "seconds": _start(rows[row])}
        for name, rows in deployments.items()
        for row, label in _LIVE_LABELS.items()
        if "stock" in rows
    }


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
    data = json.loads(results.read_text())
    live = data.get("deployments")
    click.echo(f"{live_table(live)}\n\n{unprepared_table(live)}" if live else table(_rows(data)))
    if picture:
        picture.write_text(chart(_live_bars(live) if live else _rows(data)))


if __name__ == "__main__":
    main()
