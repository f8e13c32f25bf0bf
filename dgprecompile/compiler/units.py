"""Groups kernels into translation units that take about equally long to compile."""

import heapq
import re
from collections.abc import Sequence

from dgprecompile.core.kernels import Kernel

# More kernels to a unit save little more, and keep finished work from the cache for longer.
MOST_IN_A_UNIT = 12

_HOPPER_TILE = re.compile(rb"sm90_fp8_gemm_1d2d_impl<[^,]*,(?:\s*\d+,){4}\s*(\d+),\s*(\d+),")

# Tiles of these widths straddle the blocks of scales, and their main loop is compiled this many times.
_COPIES = {96: 5, 160: 5, 192: 3}
_LEAST_WORK = 50


def work(kernel: Kernel) -> int:
    """Estimate a kernel's compile time, as roughly the KiB of its PTX. A wrong guess only costs time."""
    tile = _HOPPER_TILE.search(kernel.source)
    if tile is None:
        return _LEAST_WORK
    rows, columns = int(tile[1]), int(tile[2])
    return _LEAST_WORK + columns * _COPIES.get(columns, 1) * max(1, rows // 128)


def deal(kernels: Sequence[Kernel], jobs: int) -> list[list[Kernel]]:
    """Group kernels into as few translation units as keep all cores busy, each with its slowest kernel first.

    No ptxas can start before its whole unit is through cicc. So the slowest kernel of a unit counts
    twice, and with cores to spare the slowest of all stay alone.
    """
    count = min(len(kernels), max(jobs, -(-len(kernels) // MOST_IN_A_UNIT)))
    units: list[list[Kernel]] = [[] for _ in range(count)]
    with_room = [(0, index) for index in range(count)]
    for kernel in sorted(kernels, key=lambda kernel: (-work(kernel), kernel.source)):
        load, index = heapq.heappop(with_room)
        load += work(kernel) * (1 if units[index] else 2)
        units[index].append(kernel)
        if len(units[index]) < MOST_IN_A_UNIT:
            heapq.heappush(with_room, (load, index))
    return units
