"""Draws which kernel serves which Ms, on a logarithmic axis."""

import string
from collections.abc import Mapping
from itertools import pairwise

from dgprecompile.cache.artifacts import Health
from dgprecompile.core.kernels import KernelMap
from dgprecompile.core.warmup import MSet

LEGEND = (
    "A letter is a kernel of that shape; ! marks Ms that need a missing or corrupt one; . marks Ms that are not baked."
)


def _edges(top: int, width: int) -> list[int]:
    """The first M of each column, and one past the last. Small Ms get a column each."""
    edges = [1]
    while edges[-1] <= top:
        left = max(1, width - len(edges) + 1)
        edges.append(max(edges[-1] + 1, round(edges[-1] * ((top + 1) / edges[-1]) ** (1 / left))))
    return [*edges[:-1], top + 1]


def axis(top: int, width: int) -> str:
    edges, line = _edges(top, width), ""
    for column, (start, stop) in enumerate(pairwise(edges)):
        mark = next((4**power for power in range(12) if start <= 4**power < stop), None)
        if mark and len(line) <= column:
            line = line.ljust(column) + (f"{mark >> 10}k " if mark >= 1024 else f"{mark} ")
    return line.rstrip()


def strip(kernels: KernelMap, health: Mapping[str, Health], top: int, width: int) -> str:
    """Draw a shape's row, with a letter for the kernel that serves most Ms of each column.

    A missing one always shows.
    """
    served: dict[str, MSet] = {}
    for entries in kernels.forms.values():
        for entry, ms in entries.items():
            served[entry] = served.get(entry, MSet()) | ms
    # A layout kernel runs beside the GEMM at every M, and would hide it.
    gemms = [entry for entry in served if not any(word in entry for word in ("transpose", "pack", "arange"))]
    shown = sorted(gemms or served, key=lambda entry: (served[entry].first, entry))
    letters = {entry: string.ascii_letters[index % 52] for index, entry in enumerate(shown)}
    cells = []
    for start, stop in pairwise(_edges(top, width)):
        column = MSet.span(start, stop - 1)
        counts = {entry: len(ms & column) for entry, ms in served.items() if ms & column}
        if any(not health[entry].usable for entry in counts):
            cells.append("!")
        elif visible := [entry for entry in shown if entry in counts]:
            cells.append(letters[max(visible, key=counts.__getitem__)])
        else:
            cells.append(" " if kernels.ms & column else ".")
    return "".join(cells)
