"""Derives the variants of a Triton kernel that batches of other sizes would ask for.

Triton compiles a kernel again for an integer that is 1, a multiple of 16 or neither, for a pointer that is or is not
aligned to 16 bytes, and for each value of a constant. Made-up traffic meets only some of the combinations.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, pairwise, product
from typing import Literal, NamedTuple


class Size(NamedTuple):
    """An integer that a launch shows. Only an argument's `value`, `offset` or `constant` decides the variant."""

    path: tuple[str | int, ...]  # to it among the arguments
    kind: Literal["value", "offset", "constant", "extent"]  # an offset is in bytes; an extent is of a tensor or grid


Changes = dict[Size, int]


def _next_power(value: int) -> int:
    return 1 << max(0, value - 1).bit_length()


class Launches:
    """The sizes with which one line of the engine launched one kernel."""

    def __init__(self, sizes: Sequence[Size]) -> None:
        self._sizes = sizes
        self._batches: dict[tuple[int, ...], set[str]] = defaultdict(set)
        self._reach = 0

    def note(self, batch: str, values: tuple[int, ...], reach: int = 0) -> None:
        """A size that stays far below a batch's `reach` is one beyond which the engine launches something else."""
        self._batches[values].add(batch)
        self._reach = max(self._reach, reach)

    def changes(self, limits: Sequence[int]) -> Iterator[Changes]:
        """Every way in which another batch could change a launch. Those that change fewer sizes come first.

        `limits` are the engine's, such as the most requests and tokens of a step.
        """
        choices = self._choices(limits)
        for count in range(1, len(choices) + 1):
            for chosen in combinations(choices, count):
                for parts in product(*chosen):
                    yield {size: value for part in parts for size, value in part.items()}

    def _choices(self, limits: Sequence[int]) -> list[list[Changes]]:
        """For each set of sizes that change together, the values that it can have."""
        equal: dict[tuple[int, ...], list[Size]] = defaultdict(list)
        constants = {}
        for size, column in zip(self._sizes, zip(*self._batches, strict=True), strict=True):
            if not self._follows_the_batch(column):
                continue
            if size.kind == "constant":
                constants[size] = column
            else:
                equal[column].append(size)
        choices = []
        # A constant goes with an argument rather than an extent, where both fit.
        for column, sizes in sorted(equal.items(), key=lambda item: all(size.kind == "extent" for size in item[1])):
            powers = {size: ends for size in constants if (ends := _rounds_up(constants[size], column))}
            constants = {size: values for size, values in constants.items() if size not in powers}
            arguments = [size for size in sizes if size.kind != "extent"]
            if arguments or powers:
                choices.append(_values(column, arguments, powers, () if 2 * max(column) < self._reach else limits))
        return choices

    def _follows_the_batch(self, column: tuple[int, ...]) -> bool:
        """Whether it took three values, and two batches each had one that the other lacked.

        A size that follows the layer is the same in every batch, and one that follows the phase has two values.
        """
        seen = defaultdict(set)
        for value, batches in zip(column, self._batches.values(), strict=True):
            for batch in batches:
                seen[batch].add(value)
        ordered = sorted(seen.values(), key=len)
        return len(set(column)) > 2 and any(not smaller <= larger for smaller, larger in pairwise(ordered))


def _rounds_up(constant: tuple[int, ...], size: tuple[int, ...]) -> tuple[int, float] | None:
    """If `constant` is always `size` rounded up to a power of two and clamped, the ends of that clamp."""
    least, most = min(constant), max(constant)
    if len(set(constant)) < 3 or any(
        value != min(most, max(least, _next_power(other))) for value, other in zip(constant, size, strict=True)
    ):
        return None
    return least if least > _next_power(min(size)) else 1, most if most < _next_power(max(size)) else math.inf


def _values(
    column: tuple[int, ...], arguments: list[Size], powers: Mapping[Size, tuple[int, float]], limits: Sequence[int]
) -> list[Changes]:
    # A size such as tokens times heads is only ever a multiple of the heads.
    unit, largest = math.gcd(*column), max(column)
    values = [unit, 3 * unit, 16 * unit]
    if powers:
        limit = min((limit for limit in limits if limit >= largest), default=largest)
        values = [value for value in values if value <= _next_power(limit)]
        for power in (1 << exponent for exponent in range(_next_power(limit).bit_length())):
            values += [value for value in (power // unit * unit, (power // unit - 1) * unit) if value > 0]
    distinct = {}
    for value in values:
        constants = {size: int(min(most, max(least, _next_power(value)))) for size, (least, most) in powers.items()}
        kind = (value == 1, value % 16 == 0) if arguments else None
        distinct[(kind, *constants.values())] = dict.fromkeys(arguments, value) | constants
    return list(distinct.values())
