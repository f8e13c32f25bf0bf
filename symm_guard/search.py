"""Finds the fastest of several candidates from few noisy timings, by successive halving. It needs no torch."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from statistics import median, median_low
from typing import NamedTuple

_ROUNDS = (2, 2, 4, 8, 16)  # the timings that each round adds to every candidate that is left
_BASELINE_ROUNDS = 2  # the first candidate stays for these even if it has lost, since gains are measured against it
_FEWEST = 3  # halving stops here, and only clear losers go

_STANDARD_ERRORS = 2.0  # a smaller difference is within the noise
_TIE = 0.01  # and so is this share of the time, however steady the timings are
_CLEAR_LOSS = 0.05  # beyond the noise
_FINE_ENOUGH = 0.015  # with no more noise than this, further timings could gain little


class Result(NamedTuple):
    winner: int
    times: list[float]  # each candidate's median


def search(count: int, time: Callable[[Sequence[int]], Sequence[float]]) -> Result:
    """Choose among `count` candidates, numbered from the simplest. `time` times each that it is given, once.

    Nothing else is read, so ranks that see the same timings make the same choice.
    """
    timings: list[list[float]] = [[] for _ in range(count)]
    left = list(range(count))
    for number, repeats in enumerate(_ROUNDS):
        timed = sorted({0, *left}) if number < _BASELINE_ROUNDS else left
        order = timed * repeats  # interleaved, so that a drift in speed falls on all alike
        for candidate, taken in zip(order, time(order), strict=True):
            timings[candidate].append(taken)
        times = [median_low(each) for each in timings]  # a delay only ever adds time
        ranking = sorted(left, key=times.__getitem__)
        best, noise = times[ranking[0]], _noise([timings[each] for each in left])
        winner = min(each for each in left if times[each] <= best * (1 + max(noise, _TIE)))
        close = [each for each in ranking if min(timings[each]) <= best * (1 + noise + _CLEAR_LOSS)]
        # The best of many is likely to have been lucky, so the simplest stays until it has clearly lost.
        left = sorted({winner, min(close), *close[: max(_FEWEST, len(left) // 2)]})
        is_settled = len(left) == 1 or (len(left) <= _FEWEST and noise <= _FINE_ENOUGH)
        if is_settled and number + 1 >= _BASELINE_ROUNDS:
            break
    return Result(winner, times)


def _noise(timings: Sequence[Sequence[float]]) -> float:
    """The share by which two candidates' medians may differ by chance. Each has as many timings."""
    steps: Iterable[float] = (abs(b - a) / max(a, b, 1e-9) for each in timings for a, b in pairwise(each))
    spread = median(steps) / 0.6745  # the standard deviation of a difference, in a way that outliers do not move
    return _STANDARD_ERRORS * spread * math.sqrt(math.pi / 2 / len(timings[0]))
