"""Checks that time and memory grow no faster than the work, at ten times the reference workload's shapes.

python -m scripts.scaling
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from scripts import workload
from scripts.measure import measure

_FACTOR = 10
_NOISE = 1.15


def shapes(copies: int) -> list[str]:
    """Each copy is wider, so that it brings kernels of its own."""
    widened = []
    for shape in workload.SHAPES:
        kind, sizes = shape.split(":")
        n, rest = sizes.split("x", 1)
        widened += [f"--shape={kind}:{int(n) + 128 * copy}x{rest}" for copy in range(copies)]
    return widened


def _run(copies: int, folder: Path) -> dict[str, dict[str, Any]]:
    where, archive = f"--cache-dir={folder / 'cache'}", str(folder / "cache.tar.gz")
    options = [*shapes(copies), "--gpu=h200", "--engine=sglang", where]
    commands = {
        "plan": ["plan", *options],
        "cold bake": ["bake", *options],
        "warm bake": ["bake", *options],
        "verify": ["verify", *options],
        "status": ["status", where],
        "export": ["export", archive, where],
        "import": ["import", archive, f"--cache-dir={folder / 'copy'}"],
    }
    return {name: measure([sys.executable, "-m", "dgprecompile", *words, "--json"]) for name, words in commands.items()}


@click.command(help=__doc__)
def main() -> None:
    with tempfile.TemporaryDirectory() as small_folder, tempfile.TemporaryDirectory() as large_folder:
        small, large = _run(1, Path(small_folder)), _run(_FACTOR, Path(large_folder))
    for name, results in (("1x", small), (f"{_FACTOR}x", large)):
        click.echo(f"{name}: {results['cold bake']['shapes']} shapes, {results['cold bake']['kernels']} kernels")
    too_steep = []
    for name in small:
        seconds, memory = ([results[name][key] for results in (small, large)] for key in ("wall_seconds", "host_bytes"))
        click.echo(
            f"{name:10} {seconds[0]:7.2f} s -> {seconds[1]:7.2f} s   {memory[0] >> 20:5} MiB -> {memory[1] >> 20:5} MiB"
        )
        if any(pair[1] > pair[0] * _FACTOR * _NOISE for pair in (seconds, memory) if pair[0]):
            too_steep.append(name)
    if too_steep:
        raise click.ClickException(f"these grow faster than the work: {', '.join(too_steep)}")


if __name__ == "__main__":
    main()
