"""Compares symm_guard's search with the exhaustive method, on seeded timings. It is a simulation: no GPU runs.

python -m scripts.simulate_tuning
"""

import math
import random
from collections.abc import Sequence
from statistics import mean
from typing import NamedTuple

import click

from symm_guard.all_reduce import SIZES
from symm_guard.msccl import algorithms_for
from symm_guard.search import search

RANKS = 8
CALLS = 10  # in a graph, as the tuner's
CHECKS = 3  # the tuner's, one in each type

# The exhaustive method makes 7 calls to warm a candidate up, and takes the mean of 10 replays of 20 calls.
EXHAUSTIVE_WARM_UP, EXHAUSTIVE_CALLS = 7, 200

# Made-up microseconds for each call, and for each MiB. Each machine draws its own, near these.
COSTS = {
    "plain": (14, 7),
    "symmetric": (10, 6),
    "allpair_packet": (4, 90),
    "packet": (5, 12),
    "nvls_packet": (4, 40),
    "rsag_zero_copy": (11, 5),
    "nvls_zero_copy": (10, 4.5),
}


class Outcome(NamedTuple):
    """How one size was tuned."""

    launches: int
    exhaustive_launches: int
    excess: float  # the share by which our choice is truly slower than the exhaustive method's


def true_times(size: int, seed: int) -> list[float]:
    """The candidates of a node with NVLS. Each algorithm has a best launch, and slows down away from it."""
    machine = random.Random(seed)
    families = [("plain", [(1, 1)]), ("symmetric", [(1, 1)])]
    algorithms = algorithms_for(RANKS, nodes=1, nvls=True, sms=132, most=SIZES[-1])
    families += [(each.name, each.launches) for each in algorithms if each.least <= size <= each.most]
    times = []
    for name, launches in families:
        fixed, per_mib = (cost * machine.uniform(0.8, 1.25) for cost in COSTS[name])
        (best_blocks, best_threads), steepness = machine.choice(launches), machine.uniform(0.01, 0.2)
        for blocks, threads in launches:
            distance = math.log2(blocks / best_blocks) ** 2 + math.log2(threads / best_threads) ** 2
            times.append((fixed + per_mib * size / 2**20) * (1 + steepness * distance) * machine.uniform(1, 1.02))
    return times


def tune(size: int, seed: int, jitter: float) -> Outcome:
    times, chance = true_times(size, seed), random.Random(f"{size} {seed}")
    launches, replayed = CHECKS * len(times), set[int]()

    def timing(candidate: int) -> float:
        """One of ten calls. One in 20 meets a stall, of half its length on average."""
        stall = chance.expovariate(2) if chance.random() < 0.05 else 0
        return times[candidate] * (chance.lognormvariate(0, jitter) + stall)

    def time(order: Sequence[int]) -> list[float]:
        nonlocal launches
        launches += CALLS * (1 + len(order))  # one more replay lines the ranks up
        found = []
        for candidate in order:
            found.append(timing(candidate) * (1 if candidate in replayed else 1.3))  # a graph's first replay is slow
            replayed.add(candidate)
        return found

    ours = search(len(times), time).winner
    means = [mean(timing(each) for _ in range(EXHAUSTIVE_CALLS // CALLS)) for each in range(len(times))]
    theirs = means.index(min(means))
    return Outcome(launches, len(times) * (EXHAUSTIVE_WARM_UP + EXHAUSTIVE_CALLS), times[ours] / times[theirs] - 1)


def simulate(machines: int, jitter: float) -> dict[str, float]:
    outcomes = [tune(size, seed * len(SIZES) + at, jitter) for seed in range(machines) for at, size in enumerate(SIZES)]
    return {
        "launches": sum(each.launches for each in outcomes) / sum(each.exhaustive_launches for each in outcomes),
        "within 3%": mean(each.excess <= 0.03 for each in outcomes),
        "mean excess": mean(each.excess for each in outcomes),
        "worst excess": max(each.excess for each in outcomes),
    }


@click.command()
@click.option("--machines", type=click.IntRange(1), default=100, help="How many to make up.")
def main(machines: int) -> None:
    click.echo(f"A SIMULATION of {machines} nodes of {RANKS} GPUs, at {len(SIZES)} sizes each. No GPU has run.")
    click.echo("Launches are a share of the exhaustive method's, and an excess is over the true time of its choice.")
    for jitter in (0.01, 0.02, 0.05):
        figures = ", ".join(f"{name} {share:.1%}" for name, share in simulate(machines, jitter).items())
        click.echo(f"jitter {jitter:.0%}: {figures}")


if __name__ == "__main__":
    main()
