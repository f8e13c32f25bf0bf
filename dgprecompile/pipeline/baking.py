"""The main job: find every kernel of a plan, and compile those that the cache lacks."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.cache import entries, rehearsals
from dgprecompile.cache.files import explained
from dgprecompile.cache.manifests import sources_of
from dgprecompile.cache.store import Cache
from dgprecompile.core.errors import BakeError, IncompleteError, InputError, SetupError
from dgprecompile.core.kernels import Kernel, KernelMap
from dgprecompile.core.plan import Plan
from dgprecompile.core.progress import Progress
from dgprecompile.core.warmup import MSet, Shape
from dgprecompile.host.slots import Slots
from dgprecompile.pipeline.folders import CacheDir, cache_for
from dgprecompile.pipeline.targets import BakeTarget, Inspection, as_list, group, inspect_cache, raise_for_given

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BakeResult:
    shapes: int
    kernels: int  # compiled + cached; of a shard, its own share
    compiled: int
    cached: int
    repaired: int  # damaged entries among those compiled
    adopted: int  # entries among those cached that DeepGEMM had written itself, and that now have a checksum
    loadable: int  # kernels whose smallest call fits the memory budget
    seconds: float
    cache_dir: Path
    jits: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False)  # the counts of each JIT


@dataclass(frozen=True)
class Options:
    jobs: int | None = None
    batch: bool = True
    shard: tuple[int, int] = (1, 1)
    progress: Progress | None = None
    slots: Slots | None = None  # where the jobs are shared with the other JITs

    def owns(self, source_digest: str) -> bool:
        """Shards go by the source, so every machine divides the kernels alike before it knows them all."""
        return int(source_digest, 16) % self.shard[1] == self.shard[0] - 1


class Baked(NamedTuple):
    inspections: list[Inspection]
    compiled: frozenset[str] = frozenset()
    repaired: frozenset[str] = frozenset()
    rejected: Mapping[Shape, str] = {}  # what DeepGEMM cannot run, and why; the inspections leave these out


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
    any thread. If DeepGEMM rejects some shapes, or a rehearsal failed part way, the rest is baked before this raises.
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs is {jobs}; expected 1 or more.")
    if not 1 <= shard[0] <= shard[1]:
        raise InputError(f"the shard is {shard[0]}/{shard[1]}; expected I/N with I within 1..N.")
    return bake_with(as_list(plans), cache_dir, Options(jobs, batch, shard, progress), memory_budget)


def bake_with(listed: list[Plan], cache_dir: CacheDir, options: Options, memory_budget: int | None) -> BakeResult:
    started = time.monotonic()
    cache, targets = cache_for(listed, cache_dir), group(listed)
    parts: list[Baked] = []

    def compile_own(give_up: Callable[[], None], slots: Slots | None) -> None:
        parts.append(complete(cache, targets, replace(options, slots=slots or options.slots)))

    jits: dict[str, dict[str, Any]] = {}
    unbuilt: list[str] = []
    # The first shard has all of the other JITs.
    if options.shard[0] == 1 and any(rehearsal.others for plan in listed for rehearsal in plan.rehearsals):
        from dgprecompile.pipeline.other_jits import bake_others
        from dgprecompile.pipeline.rehearsing import Work

        jits, unbuilt = bake_others(cache, listed, Work(compile_own, options.jobs, options.progress))
    if not parts:
        compile_own(lambda: None, None)
    inspections, compiled, repaired, rejected = parts[0]

    health = {
        e: found.health[e] for found in inspections for e, source in found.sources.items() if options.owns(source)
    }
    native = [entry for entry in health if health[entry].state == "native" and entry not in compiled]
    adopted = _tidy(cache, inspections, native)
    loadable = set()
    for found in inspections:
        for shape, kernels in found.maps.items():
            if shape in found.target.fixed:  # the server loads these at their first use
                continue
            if not kernels.sources:
                log.warning("%s needs no kernel at these Ms", shape)
            for entry, (m, _) in kernels.first_calls().items():
                if memory_budget is None or found.target.plans[0].load_bytes(shape, m) <= memory_budget:
                    loadable.add(entry)
    counts = {"kernels": len(health), "compiled": len(compiled), "cached": len(health) - len(compiled)}
    result = BakeResult(
        shapes=sum(len(found.target.requests) for found in inspections),
        **counts,
        repaired=len(repaired),
        adopted=adopted,
        loadable=len(loadable & health.keys()),
        seconds=round(time.monotonic() - started, 3),
        cache_dir=cache.root,
        jits={"deep_gemm": counts, **jits},
    )
    raise_for_given(listed, rejected)
    stopped = [failure for plan in listed for failure in plan.failures]
    if problems := [*rejected.values(), *dict.fromkeys([*stopped, *unbuilt])]:
        error = IncompleteError("\n".join(["the cache is incomplete, though all the rest was baked:", *problems]))
        error.result = result
        raise error
    return result


def complete(cache: Cache, targets: list[BakeTarget], options: Options) -> Baked:
    """Check, lock, check again, build. Nothing is written if nothing is missing."""

    def check() -> tuple[list[Inspection], bool]:
        inspections = [inspect_cache(cache, target) for target in targets]
        return inspections, not any(_calls_to_make(found, options) for found in inspections)

    inspections, whole = check()
    if whole:
        return Baked(inspections)
    from dgprecompile.cache.lock import bake_lock
    from dgprecompile.host.resources import shortages_explained

    with shortages_explained(), bake_lock(cache):
        inspections, whole = check()
        return Baked(inspections) if whole else _build(cache, inspections, options)


def _calls_to_make(found: Inspection, options: Options) -> dict[Shape, MSet]:
    """The Ms that nobody has discovered yet, and one M for each known kernel whose files are not usable."""
    calls = found.undiscovered()
    asked: set[str] = set()
    for shape, kernels in found.maps.items():
        wanted = {e for e, source in kernels.sources.items() if not found.health[e].usable and options.owns(source)}
        if wanted - asked:
            firsts = kernels.first_calls()
            calls[shape] = calls.get(shape, MSet()) | MSet.of(firsts[entry][0] for entry in wanted - asked)
            asked |= wanted
    return calls


def _build(cache: Cache, before: list[Inspection], options: Options) -> Baked:
    # Imported here, so that a bake with nothing to do does not pay for them.
    from dgprecompile.cache.writer import Writer
    from dgprecompile.compiler.builder import Builder
    from dgprecompile.compiler.head_start import likely_batch
    from dgprecompile.discovery.driver import discover
    from dgprecompile.host.processes import ChildProcesses
    from dgprecompile.host.resources import default_jobs
    from dgprecompile.host.toolchain import host_compiler

    host_compiler()
    jobs, toolchain = options.jobs or default_jobs(), before[0].target.stack.toolchain
    # The monitor of `run` should hear of each kernel by name.
    batch = options.batch and not toolchain.monitored
    maps, damaged = [dict(found.maps) for found in before], set()
    rejected: list[dict[Shape, str]] = [{} for _ in before]
    with Writer(cache) as writer, ChildProcesses([writer.folder]) as children, explained(children.folder.parent):

        def publish(kernel: Kernel, cubin: bytes) -> None:
            writer.publish(kernel.entry, entries.files_of(kernel, cubin))

        def consider(kernel: Kernel) -> None:
            health = entries.inspect(cache.locate(kernel.entry), kernel.source_digest)
            if not health.usable and options.owns(kernel.source_digest):
                damaged.update([kernel.entry] if health.state == "corrupt" else [])
                builder.add(kernel)

        with Builder(children, toolchain.nvcc, publish, jobs, batch, options.progress, options.slots) as builder:
            for found, known, left_out in zip(before, maps, rejected, strict=True):
                calls, stack = _calls_to_make(found, options), found.target.stack
                fixed = [found.maps[shape] for shape in found.target.fixed if calls.pop(shape, None)]
                if jobs > 1 and any(shape.kind in ("normal", "contiguous", "masked") for shape in calls):
                    builder.expect(likely_batch(stack))
                if calls:
                    new = discover(children, stack, calls, jobs, consider, options.progress, None, left_out.__setitem__)
                    known.update({shape: known[shape] | kernels for shape, kernels in new.items()})
                for kernel in _from_rehearsals(found.target, fixed):
                    consider(kernel)

        after = [
            inspect_cache(cache, found.target, known).without(left_out)
            for found, known, left_out in zip(before, maps, rejected, strict=True)
        ]
        for found in after:
            for entry, source in found.sources.items():
                if options.owns(source) and not found.health[entry].usable:
                    raise BakeError(
                        f"{entry} is {found.health[entry].state} after the bake. Either something else is changing "
                        f"{cache.root}, or a manifest no longer fits this DeepGEMM: delete {cache.manifests_folder} "
                        "and bake again."
                    )
            for manifest in found.manifests():
                writer.save(manifest)
        writer.remove_withheld_values()
    reasons = {shape: why for left_out in rejected for shape, why in left_out.items()}
    return Baked(after, frozenset(builder.compiled), frozenset(damaged), reasons)


def _from_rehearsals(target: BakeTarget, fixed: list[KernelMap]) -> Iterator[Kernel]:
    """Kernels whose sources only the engine can bring about."""
    wanted = set(sources_of(fixed))
    for rehearsal in (rehearsal for plan in target.plans for rehearsal in plan.rehearsals):
        if own := wanted & sources_of(rehearsal.fixed).keys():
            wanted -= own
            yield from (kernel for entry, kernel in rehearsal.sources(own).items() if entry in own)


def _tidy(cache: Cache, inspections: list[Inspection], native: list[str]) -> int:
    """Note what a complete cache is now used for; a read-only one works without. Returns how many it adopted."""
    unsaved = [m for found in inspections for m in found.manifests() if not cache.manifests(m.file_name)[0]]
    whole = [r for found in inspections for plan in found.target.plans for r in plan.rehearsals if not r.failure]
    unkept = [rehearsal for rehearsal in whole if not rehearsals.files(cache, rehearsals.file_name(rehearsal))]
    # Only the first root is ever written to.
    native, adopted = [entry for entry in native if cache.locate(entry).parent == cache.entries_folder], 0
    if unsaved or unkept or native:
        from dgprecompile.cache.writer import Writer

        with suppress(SetupError), Writer(cache) as writer:
            adopted = sum(writer.adopt(entry) for entry in native)
            for rehearsal in unkept:
                writer.keep(rehearsal)
            for manifest in unsaved:
                writer.save(manifest)
            writer.remove_withheld_values()
    return adopted
