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
from dgprecompile.pipeline.completing import Baked, complete
from dgprecompile.pipeline.folders import CacheDir, cache_for
from dgprecompile.pipeline.options import Options, store_named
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
) -> BakeResult:
    """Make the cache complete for `plans`. A complete cache is only read.

    `cache_dir` defaults to the folder that the engine will read, and `jobs` to all the cores and memory
    that this process may use. `shard=(i, n)` compiles the i-th of n shares, counting from 1.
    `memory_budget`, in bytes, only decides `loadable`. `progress(stage, done, total)` may be called from
    any thread. If DeepGEMM rejects some shapes, or a rehearsal failed part way, the rest is baked before this raises.
    `remote` names a store to share kernels through, and defaults to DGPRECOMPILE_REMOTE.
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs is {jobs}; expected 1 or more.")
    if not 1 <= shard[0] <= shard[1]:
        raise InputError(f"the shard is {shard[0]}/{shard[1]}; expected I/N with I within 1..N.")
    options = Options(jobs, batch, shard, progress, remote=store_named(remote, remote_read_only), fills_store=True)
    return bake_with(as_list(plans), cache_dir, options, memory_budget)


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

        jits, unbuilt = bake_others(cache, listed, Work(compile_own, options.jobs, options.progress), options)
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
        fetched=len(baked.fetched),
        reused=len(baked.reused),
        uploaded=baked.uploaded,
    )
    raise_for_given(listed, rejected)
    stopped = [failure for plan in listed for failure in plan.failures]
    if problems := [*rejected.values(), *dict.fromkeys([*stopped, *unbuilt])]:
        error = IncompleteError("\n".join(["the cache is incomplete, though all the rest was baked:", *problems]))
        error.result = result
        raise error
    return result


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
