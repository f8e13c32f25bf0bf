"""The main job: find every kernel of a plan, and compile those that the cache lacks."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dgprecompile._warmup import MSet, Shape
from dgprecompile.cache import entries
from dgprecompile.cache.files import explained
from dgprecompile.cache.store import Cache
from dgprecompile.errors import BakeError, InputError, SetupError
from dgprecompile.kernels import Kernel
from dgprecompile.planning.plan import Plan
from dgprecompile.progress import Progress
from dgprecompile.workload import CacheDir, Workload, as_list, group, open_cache

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BakeResult:
    shapes: int
    kernels: int  # compiled + cached; of a shard, its own share
    compiled: int
    cached: int
    repaired: int  # damaged entries among those compiled
    adopted: int  # entries among those cached that DeepGEMM had written itself
    loadable: int  # kernels whose smallest call fits the memory budget
    seconds: float
    cache_dir: Path


@dataclass(frozen=True)
class Options:
    jobs: int | None = None
    batch: bool = True
    shard: tuple[int, int] = (1, 1)
    progress: Progress | None = None

    def owns(self, source_digest: str) -> bool:
        """Shards go by the source, so every machine divides the kernels alike before it knows them all."""
        return int(source_digest, 16) % self.shard[1] == self.shard[0] - 1


def bake(
    plans: Plan | Iterable[Plan],
    cache_dir: CacheDir = None,
    *,
    jobs: int | None = None,
    batch: bool = True,
    memory_budget: int | None = None,
    shard: tuple[int, int] = (1, 1),
    progress: Progress | None = None,
) -> BakeResult:
    """Make the cache complete for `plans`. A complete cache is only read.

    `cache_dir` defaults to the folder that the engine will read, and `jobs` to all the cores and memory
    that this process may use. `shard=(i, n)` compiles the i-th of n shares, counting from 1.
    `memory_budget`, in bytes, only decides `loadable`. `progress(stage, done, total)` may be called from
    any thread.
    """
    started = time.monotonic()
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs is {jobs}; expected 1 or more.")
    if not 1 <= shard[0] <= shard[1]:
        raise InputError(f"the shard is {shard[0]}/{shard[1]}; expected I/N with I within 1..N.")
    listed, options = as_list(plans), Options(jobs, batch, shard, progress)
    workloads = group(listed)
    cache = open_cache(cache_dir, listed, workloads)
    compiled = complete(cache, workloads, options)

    health = {
        entry: workload.health[entry]
        for workload in workloads
        for entry, source in workload.sources.items()
        if options.owns(source)
    }
    native = [entry for entry in health if health[entry].state == "native" and entry not in compiled]
    _tidy(cache, workloads, native)
    loadable = set()
    for workload in workloads:
        for shape, sweep in workload.sweeps.items():
            if not sweep.sources:
                log.warning("%s needs no kernel at these Ms", shape)
            for entry, (m, _) in sweep.first_calls().items():
                if memory_budget is None or workload.plans[0].load_bytes(shape, m) <= memory_budget:
                    loadable.add(entry)
    return BakeResult(
        shapes=sum(len(workload.requests) for workload in workloads),
        kernels=len(health),
        compiled=len(compiled),
        cached=len(health) - len(compiled),
        repaired=sum(health[entry].state == "corrupt" for entry in compiled),
        adopted=len(native),
        loadable=len(loadable & health.keys()),
        seconds=round(time.monotonic() - started, 3),
        cache_dir=cache.root,
    )


def complete(cache: Cache, workloads: list[Workload], options: Options) -> set[str]:
    """Check, lock, check again, build. Returns the entries that were compiled; writes nothing if none is missing."""
    if not _survey(cache, workloads, options):
        return set()
    from dgprecompile.cache.writer import bake_lock

    with bake_lock(cache):
        return _build(cache, workloads, options) if _survey(cache, workloads, options) else set()


def _survey(cache: Cache, workloads: list[Workload], options: Options) -> bool:
    """Whether there is work to do."""
    for workload in workloads:
        workload.survey(cache)
    return any(_calls_to_make(workload, options) for workload in workloads)


def _calls_to_make(workload: Workload, options: Options) -> dict[Shape, MSet]:
    """The Ms that nobody has discovered yet, and one M for each known kernel whose files are not usable."""
    calls = workload.undiscovered()
    asked: set[str] = set()
    for shape, sweep in workload.sweeps.items():
        wanted = {e for e, source in sweep.sources.items() if not workload.health[e].usable and options.owns(source)}
        if wanted - asked:
            firsts = sweep.first_calls()
            calls[shape] = calls.get(shape, MSet()) | MSet.of(firsts[entry][0] for entry in wanted - asked)
            asked |= wanted
    return calls


def _build(cache: Cache, workloads: list[Workload], options: Options) -> set[str]:
    # Imported here, so that a bake with nothing to do does not pay for them.
    from dgprecompile.build.builder import Builder
    from dgprecompile.build.head_start import likely_batch
    from dgprecompile.cache.writer import Writer
    from dgprecompile.discovery.driver import discover
    from dgprecompile.environment.resources import default_jobs
    from dgprecompile.environment.toolchain import host_compiler
    from dgprecompile.processes import Crew

    host_compiler()
    jobs = options.jobs or default_jobs()
    # The monitor of `run` should hear of each kernel by name.
    batch = options.batch and not workloads[0].setup.toolchain.monitored
    with Writer(cache) as writer, Crew(also_remove=[writer.folder]) as crew, explained(crew.folder.parent):

        def publish(kernel: Kernel, cubin: bytes) -> None:
            writer.publish(kernel.entry, entries.files_of(kernel, cubin))

        with Builder(crew, workloads[0].setup.toolchain.nvcc, publish, jobs, batch, options.progress) as builder:
            for workload in workloads:

                def consider(kernel: Kernel, workload: Workload = workload) -> None:
                    health = entries.inspect(cache.locate(kernel.entry), kernel.source_digest)
                    workload.health[kernel.entry] = health
                    if not health.usable and options.owns(kernel.source_digest):
                        builder.add(kernel)

                if calls := _calls_to_make(workload, options):
                    if jobs > 1 and any(shape.kind in ("normal", "contiguous", "masked") for shape in calls):
                        builder.expect(likely_batch(workload.setup))
                    for shape, sweep in discover(crew, workload.setup, calls, jobs, consider, options.progress).items():
                        workload.sweeps[shape].add(sweep)

        for workload in workloads:
            owned = {entry: source for entry, source in workload.sources.items() if options.owns(source)}
            for entry, health in cache.inspect(owned).items():
                if not health.usable:
                    raise BakeError(
                        f"{entry} is {health.state} after the bake. Either something else is changing {cache.root}, "
                        f"or a manifest no longer fits this DeepGEMM: delete {cache.manifests_folder} and bake again."
                    )
            for manifest in workload.manifests():
                writer.save(manifest)
    return builder.compiled


def _tidy(cache: Cache, workloads: list[Workload], native: list[str]) -> None:
    """Note what a complete cache is now used for. A read-only one works without."""
    unsaved = [m for workload in workloads for m in workload.manifests() if not cache.manifests(m.file_name)[0]]
    if unsaved or native:
        from dgprecompile.cache.writer import Writer

        with suppress(SetupError), Writer(cache) as writer:
            for entry in native:
                writer.adopt(entry)
            for manifest in unsaved:
                writer.save(manifest)
