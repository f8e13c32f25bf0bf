"""Counts a plan's kernels, and those that the cache has, without compiling or writing anything."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from dgprecompile.core.plan import Plan
from dgprecompile.discovery.driver import discover
from dgprecompile.host.resources import default_jobs
from dgprecompile.pipeline.folders import CacheDir, cache_for
from dgprecompile.pipeline.options import Options
from dgprecompile.pipeline.targets import group, inspect_cache

# CPU time for one kernel, between the two hosts of the benchmarks.
_BATCHED_SECONDS = 2.5
_SINGLE_SECONDS = 5.0


class KernelCount(NamedTuple):
    kernels: int
    cached: int
    estimated_seconds: float


def count_kernels(plans: Sequence[Plan], cache_dir: CacheDir, options: Options) -> KernelCount:
    """What the manifests already know is not discovered again."""
    cache, jobs = cache_for(plans, cache_dir), options.jobs or default_jobs()
    usable: dict[str, bool] = {}
    discovering = 0.0
    for target in group(plans):
        found = inspect_cache(cache, target)
        if calls := found.undiscovered():
            started = time.monotonic()
            with target.stack.children() as children:
                new = discover(children, target.stack, calls, jobs, progress=options.progress)
            discovering += time.monotonic() - started
            found = inspect_cache(cache, target, found.maps | {s: found.maps[s] | more for s, more in new.items()})
        usable |= {e: found.health[e].usable for e, source in found.sources.items() if options.owns(source)}
    missing = len(usable) - sum(usable.values())
    compiling = -(-missing // jobs) * (_BATCHED_SECONDS if options.batch else _SINGLE_SECONDS)
    return KernelCount(len(usable), len(usable) - missing, round(discovering + compiling, 1))
