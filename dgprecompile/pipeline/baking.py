"""The main job: find every kernel of a plan, and compile those that the cache lacks."""

import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dgprecompile.cache import rehearsals
from dgprecompile.cache.store import Cache
from dgprecompile.core.errors import IncompleteError, InputError, SetupError
from dgprecompile.core.plan import Plan
from dgprecompile.core.progress import Progress
from dgprecompile.host.slots import Slots
from dgprecompile.pipeline import cautions
from dgprecompile.pipeline.bake_record import BakeRecord
from dgprecompile.pipeline.completing import Baked, complete
from dgprecompile.pipeline.folders import CacheDir, cache_for
from dgprecompile.pipeline.options import Options, store_named
from dgprecompile.pipeline.settling import settled
from dgprecompile.pipeline.targets import Inspection, as_list, group, raise_for_given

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
    fetched: int = 0  # entries among those cached that came from the store
    reused: int = 0  # entries among those cached whose machine code was found under another key
    uploaded: int = 0
    gaps: tuple[str, ...] = ()  # why the server may still compile, each with its remedy
    left_to_server: tuple[str, ...] = ()  # what no bake can do for the other JITs


def bake(
    plans: Plan | Iterable[Plan],
    cache_dir: CacheDir = None,
    *,
    jobs: int | None = None,
    batch: bool = True,
    memory_budget: int | None = None,
    shard: tuple[int, int] = (1, 1),
    progress: Progress | None = None,
    remote: str | os.PathLike[str] | None = None,
    remote_read_only: bool = False,
    allow_partial: bool = False,
) -> BakeResult:
    """Make the cache complete for `plans`. A complete cache is only read.

    Where the rules leave a plan with gaps, the installed engine is rehearsed. If the server may still compile after
    that, the rest is baked and BakeError is raised; with `allow_partial`, the result's `gaps` say why.

    `cache_dir` defaults to the folder that the engine will read, and `jobs` to all the cores and memory
    that this process may use. `shard=(i, n)` compiles the i-th of n shares, counting from 1.
    `memory_budget`, in bytes, only decides `loadable`. `progress(stage, done, total)` may be called from
    any thread. `remote` names a store to share kernels through, and defaults to DGPRECOMPILE_REMOTE.
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs is {jobs}; expected 1 or more.")
    if not 1 <= shard[0] <= shard[1]:
        raise InputError(f"the shard is {shard[0]}/{shard[1]}; expected I/N with I within 1..N.")
    store = store_named(remote, remote_read_only)
    options = Options(jobs, batch, shard, progress, remote=store, fills_store=True, allow_partial=allow_partial)
    return bake_with(settled(as_list(plans), cache_dir=cache_dir, remote=store), cache_dir, options, memory_budget)


def bake_with(listed: list[Plan], cache_dir: CacheDir, options: Options, memory_budget: int | None) -> BakeResult:
    """Bake, judge whether the servers will compile, and record that in the cache."""
    cache = cache_for(listed, cache_dir)
    cautions.require_kernels(listed)
    with BakeRecord(cache, listed, options) as record:
        result, own_gaps = _bake(cache, listed, options, memory_budget)
        shared = bool(options.remote and options.remote.writable)
        gaps = [
            (*plan.gaps, *cautions.of_the_machine(plan, shared), *more)
            for plan, more in zip(listed, own_gaps, strict=True)
        ]
        record.finish(gaps)
    # These are not recorded, since they do not travel with an export.
    gaps += [] if options.for_run else [tuple(cautions.of_the_folder(plan, cache)) for plan in listed]
    result = replace(result, gaps=tuple(dict.fromkeys(line for lines in gaps for line in lines)))
    if result.gaps and not options.allow_partial:
        raise IncompleteError(result)
    return result


def bake_ahead(by_rules: Plan, cache_dir: CacheDir, options: Options) -> BakeResult:
    """Bake the rules' kernels while the engine is rehearsed. The cache counts as unfinished until `bake_with` ends."""
    cache = cache_for([by_rules], cache_dir)
    BakeRecord(cache, [by_rules], options).begin(even_if_held=True)
    return _bake(cache, [by_rules], options, None)[0]


def _bake(
    cache: Cache, listed: list[Plan], options: Options, memory_budget: int | None
) -> tuple[BakeResult, list[list[str]]]:
    """Returns the result, and for each plan what could not be baked."""
    started, targets = time.monotonic(), group(listed)
    parts: list[Baked] = []

    def compile_own(give_up: Callable[[], None], slots: Slots | None) -> None:
        parts.append(complete(cache, targets, replace(options, slots=slots or options.slots)))

    jits: dict[str, dict[str, Any]] = {}
    unbuilt: list[list[str]] = [[] for _ in listed]
    left_to_server: list[str] = []
    # The first shard has all of the other JITs.
    if options.shard[0] == 1 and any(rehearsal.others for plan in listed for rehearsal in plan.rehearsals):
        from dgprecompile.pipeline.other_jits import bake_others
        from dgprecompile.pipeline.rehearsing import Work

        work = Work(compile_own, options.jobs, options.progress)
        jits, unbuilt, left_to_server = bake_others(cache, listed, work, options)
    if not parts:
        compile_own(lambda: None, None)
    baked = parts[0]
    inspections, compiled, repaired, rejected = baked[:4]
    if options.remote:
        from dgprecompile.pipeline.sharing import upload_rehearsal

        for rehearsal in (r for plan in listed for r in plan.rehearsals if not r.failure):
            upload_rehearsal(options.remote, rehearsal, options.fills_store)

    health = {
        e: found.health[e] for found in inspections for e, source in found.sources.items() if options.owns(source)
    }
    native = [entry for entry in health if health[entry].state == "native" and entry not in compiled]
    counts: dict[str, Any] = {"kernels": len(health), "compiled": len(compiled), "cached": len(health) - len(compiled)}
    result = BakeResult(
        shapes=sum(len(found.target.requests) for found in inspections),
        **counts,
        repaired=len(repaired),
        adopted=_tidy(cache, inspections, native),
        loadable=len(_loadable(inspections, memory_budget) & health.keys()),
        seconds=round(time.monotonic() - started, 3),
        cache_dir=cache.root,
        jits={"deep_gemm": counts, **jits},
        fetched=len(baked.fetched),
        reused=len(baked.reused),
        uploaded=baked.uploaded,
        left_to_server=tuple(left_to_server),
    )
    raise_for_given(listed, rejected)
    refused = [[why for shape, why in rejected.items() if shape in plan.requests] for plan in listed]
    return result, [own + others for own, others in zip(refused, unbuilt, strict=True)]


def _loadable(inspections: list[Inspection], memory_budget: int | None) -> set[str]:
    loadable = set()
    for found in inspections:
        for shape, kernels in found.maps.items():
            if shape in found.target.fixed:  # the server loads these at their first use
                continue
            if not kernels.sources:
                log.info("%s needs no kernel at these Ms", shape)
            for entry, (m, _) in kernels.first_calls().items():
                if memory_budget is None or found.target.plans[0].load_bytes(shape, m) <= memory_budget:
                    loadable.add(entry)
    return loadable


def _tidy(cache: Cache, inspections: list[Inspection], native: list[str]) -> int:
    """Note what a complete cache is now used for; a read-only one works without. Returns how many it adopted."""
    manifests = [manifest for found in inspections for manifest in found.manifests()]
    unsaved = [manifest for manifest in manifests if not cache.manifests(manifest.file_name)[0]]
    for manifest in manifests:
        with suppress(OSError):  # `prune --max-size` goes by this time
            os.utime(cache.manifests_folder / manifest.file_name)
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
