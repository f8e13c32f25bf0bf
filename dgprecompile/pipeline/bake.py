"""`bake`: finds every kernel of a plan, and compiles those that the cache lacks."""

import os
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dgprecompile.cache.artifacts import Artifact
from dgprecompile.cache.manifests import MANIFESTS, Manifest, sources_of
from dgprecompile.cache.records import Kind
from dgprecompile.cache.rehearsals import REHEARSALS
from dgprecompile.cache.writer import Writer
from dgprecompile.core import events
from dgprecompile.core.errors import IncompleteError, InputError, SetupError
from dgprecompile.core.kernels import Kernel
from dgprecompile.core.plan import Plan
from dgprecompile.core.progress import Progress
from dgprecompile.pipeline import cautions, sharing
from dgprecompile.pipeline.bake_record import BakeRecord
from dgprecompile.pipeline.builders import deep_gemm, rehearsed
from dgprecompile.pipeline.builders.entries import Baked
from dgprecompile.pipeline.folders import CacheDir, cache_for
from dgprecompile.pipeline.learning import Learning
from dgprecompile.pipeline.options import Options, store_named
from dgprecompile.pipeline.rehearsing import EngineRun, is_open, looked_up
from dgprecompile.pipeline.survey import Survey, roots_of, survey
from dgprecompile.pipeline.targets import as_list, group, raise_for_given


@dataclass(frozen=True)
class BakeResult:
    shapes: int = 0
    kernels: int = 0  # compiled + cached; of a shard, its own part
    compiled: int = 0
    cached: int = 0
    repaired: int = 0  # damaged entries among those compiled
    adopted: int = 0  # entries that DeepGEMM had written itself, and that proved the same as ours
    loadable: int = 0  # kernels whose smallest call fits the memory budget
    seconds: float = 0.0
    cache_dir: Path = Path()
    jits: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False)  # the counts of each JIT
    fetched: int = 0  # entries among those cached that came from the store
    reused: int = 0  # entries among those cached whose machine code was found under another key
    uploaded: int = 0
    gaps: tuple[str, ...] = ()  # why the server may still compile, each with its remedy
    left_to_server: tuple[str, ...] = ()  # what no bake can do for the other JITs
    names: tuple[str, ...] = ()  # under which the deployments are on record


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
    that this process may use. `shard=(i, n)` compiles the i-th of n parts, counting from 1.
    `memory_budget`, in bytes, only decides `loadable`. `progress(stage, done, total)` may be called from
    any thread. `remote` names a store to share kernels through, and defaults to DGPRECOMPILE_REMOTE. An
    upload that is incomplete raises BakeError, after the cache is whole.
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs is {jobs}; expected 1 or more.")
    if not 1 <= shard[0] <= shard[1]:
        raise InputError(f"the shard is {shard[0]}/{shard[1]}; expected I/N with I within 1..N.")
    options = Options(jobs, batch, shard, store=store_named(remote, remote_read_only), allow_partial=allow_partial)
    return Bake(as_list(plans), cache_dir, options, memory_budget).run(progress)


class Bake:
    """One bake. Afterwards, `plans` hold what the engine added to them."""

    def __init__(self, plans: list[Plan], cache_dir: CacheDir, options: Options, memory_budget: int | None) -> None:
        self.plans, self._cache, self._options = plans, cache_for(plans, cache_dir), options
        self._memory_budget, self._started = memory_budget, time.monotonic()
        self._baked, self._others_compiled = Baked(), set[Artifact]()
        self._kernels: dict[str, Kernel] = {}  # that the engine asked for
        self._interim: list[Manifest] = []  # of plans that the engine had not yet added to
        self._failures: dict[int, list[str]] = {at: [] for at in range(len(plans))}

    def run(self, progress: Progress | None) -> BakeResult:
        cache, options = self._cache, replace(self._options, progress=progress)
        self._options = options
        cautions.require_kernels(self.plans)
        # A server that may compile for itself does not wait for a rehearsal that nobody asked for.
        only_if_told = options.for_server and options.allow_partial
        self.plans = [looked_up(plan, cache.setting, options.store, only_if_told) for plan in self.plans]

        with BakeRecord(cache, self.plans, options) as record:
            others = {}
            for at, plan in enumerate(self.plans):
                if at and is_open(plan):  # an earlier one may have had the same rehearsal
                    plan = self.plans[at] = looked_up(plan, cache.setting, None)
                if plan.all_jits and options.shard[0] == 1:  # the first shard has all of the other JITs
                    others[at] = rehearsed.look_up(cache, plan, roots_of(plan), options.store)
                # A server does not pay at every start for a build that has failed.
                builds = at in others and bool(others[at].problems if options.beside else others[at].needs_a_bake)
                if builds or is_open(plan):
                    record.begin()
                    if builds and others[at].unbaked:
                        rehearsed.start_from_nearest(cache, plan, roots_of(plan), options.store)
                    self._rehearse(at, builds)
                if at in others:
                    found = survey(cache, plan, roots_of(plan)) if builds else others[at]
                    others[at] = rehearsed.settle_in(cache, plan, found)
            self._complete()
            self._save_manifests()
            raise_for_given(self.plans, self._baked.rejected)
            gaps = [self._gaps_of(at, others.get(at)) for at in range(len(self.plans))]
            record.finish(self.plans, gaps)
        # Until the outcome listed them, a prune could take them.
        self._save(REHEARSALS, [found for plan in self.plans for found in plan.rehearsals if not found.failure])

        uploaded = self._push(others)
        for plan in (self.plans[at] for at in others if not options.beside):  # the sidecar does this itself
            self._keep_learned(plan)
        for at, plan in enumerate(() if options.for_server else self.plans):
            # These are not recorded, since they do not travel with an export.
            gaps[at] += cautions.of_the_folders(plan, cache, others.get(at))
        result = self._result(sum(others.values(), Survey([], {}, [])), gaps, uploaded)
        events.emit("bake", **result.jits["deep_gemm"], seconds=result.seconds, cache_dir=cache.root)
        self._require_whole(result)
        return result

    def _rehearse(self, at: int, builds: bool, thorough: bool = False) -> None:
        """Run the engine for one plan, and meanwhile compile the kernels that are known already."""
        plan, options = self.plans[at], self._options
        with EngineRun(plan, self._cache) as engine, ExitStack() as writing:
            collector = None
            if builds:
                writer = writing.enter_context(Writer(self._cache))
                collector = rehearsed.Collector(writer, plan.engine, engine.home, roots_of(plan), options)
            engine.start(tracker := collector.tracker if collector else None, thorough)

            def progress(stage: str, done: int, total: int) -> None:
                engine.check()
                if options.progress:
                    options.progress(stage, done, total)

            meanwhile = replace(options, progress=progress, slots=tracker.slots if tracker else None)
            deep_gemm.complete(self._cache, group(self.plans), meanwhile, self._baked)
            self._interim += self._baked.manifests()
            self.plans[at] = engine.finish()
            self._kernels |= engine.kernels
            if collector:
                self._others_compiled |= collector.compiled
                if not engine.failure:
                    collector.save(plan)
        self._failures[at] += [engine.failure] if engine.failure and not self.plans[at].failures else []

    def _complete(self) -> None:
        """Add the rest of DeepGEMM's kernels. A kept rehearsal names those that only the engine can ask for."""
        for thorough in (False, True, None):  # it may have been of either kind
            deep_gemm.complete(self._cache, group(self.plans), self._options, self._baked, self._kernels)
            waiting = [at for at, plan in enumerate(self.plans) if self._absent(plan)]
            if not waiting or thorough is None:
                break
            for at in waiting:
                self._rehearse(at, False, thorough)

    def _absent(self, plan: Plan) -> list[str]:
        health = {entry: health for found in self._baked.inspections for entry, health in found.health.items()}
        sources = sources_of(plan.fixed.values())
        return [entry for entry in sources if self._options.owns(sources[entry]) and not health[entry].usable]

    def _save(self, kind: Kind[Any], records: Iterable[Any]) -> bool:
        """Save the records that the cache lacks, and say if there were any. A read-only cache works without."""
        # By what the files hold, since an earlier format gave them other names.
        unsaved = [r for r in records if kind.name_of(r) not in map(kind.name_of, self._cache.kept(kind, r.key))]
        if unsaved:
            with suppress(SetupError), Writer(self._cache) as writer:
                for record in unsaved:
                    writer.save(kind, record)
                writer.remove_withheld_values()
        return bool(unsaved)

    def _save_manifests(self) -> None:
        """Save the manifests, to show what the cache is used for."""
        if self._save(MANIFESTS, manifests := self._baked.manifests()):
            seen = (e for found in self._baked.inspections for e, health in found.health.items() if health.usable)
            if not all(self._cache.locate(entry).folder.exists() for entry in seen):
                self._complete()  # a prune took them while no manifest of ours listed them
        with suppress(OSError):
            self._leave_only(manifests)

    def _leave_only(self, manifests: list[Manifest]) -> None:
        """Delete this bake's interim manifests, and mark its final ones as just baked."""
        names = set(map(MANIFESTS.file_name, manifests))
        for name in set(map(MANIFESTS.file_name, self._interim)) - names:
            (self._cache.folder_of(MANIFESTS) / name).unlink(missing_ok=True)
        for manifest in manifests:
            for path, found in self._cache.files(MANIFESTS, manifest.key).items():
                if isinstance(found, Manifest) and MANIFESTS.file_name(found) in names:
                    os.utime(path)  # `prune --max-size` goes by this time

    def _gaps_of(self, at: int, others: Survey | None) -> list[str]:
        plan, store = self.plans[at], self._options.store
        gaps = [*plan.gaps, *cautions.of_the_machine(plan, bool(store and store.remote.writable)), *self._failures[at]]
        gaps += [why for shape, why in self._baked.rejected.items() if shape in plan.requests]
        gaps += [f"the engine no longer asks for {entry}. Delete its kept rehearsal." for entry in self._absent(plan)]
        return gaps + (others.gaps + others.problems if others and not (plan.failures or self._failures[at]) else [])

    def _push(self, others: dict[int, Survey]) -> int:
        if (store := self._options.store) is None:
            return 0
        store.warn_if_empty()
        uploaded: set[str] = set()
        for at, plan in enumerate(self.plans):
            found = next((found for found in self._baked.inspections if plan in found.target.plans), None)
            inventory = others[at].inventories[0] if at in others and not others[at].needs_a_bake else None
            if found or plan.rehearsals:
                uploaded |= sharing.push(self._options, self._cache, plan, found, self._baked.pointers, inventory)
        if not self._options.for_server:  # whose plugin fetches the one that it needs
            from dgprecompile.pipeline import tables

            tables.exchange(self._cache, store)
        return len(uploaded)

    def _keep_learned(self, plan: Plan) -> None:
        """Share what the plan's servers have learned, and forget what has been lost of that."""
        learning, store = Learning(self._cache, plan), self._options.store
        with suppress(SetupError):  # a read-only cache works without
            if store:
                learning.fetch(store)
            record = learning.save()
            if store:
                learning.upload(store, record)

    def _result(self, others: Survey, gaps: list[list[str]], uploaded: int) -> BakeResult:
        baked, budget = self._baked, self._memory_budget
        own = {e for found in baked.inspections for e, source in found.sources.items() if self._options.owns(source)}
        counts: dict[str, Any] = {
            "kernels": len(own),
            "compiled": len(baked.compiled),
            "cached": len(own - baked.compiled),
        }
        return BakeResult(
            shapes=sum(len(found.target.requests) for found in baked.inspections),
            **counts,
            **{name: len(getattr(baked, name)) for name in ("repaired", "adopted", "fetched", "reused")},
            loadable=len(own & {entry for found in baked.inspections for entry in found.loadable(budget)}),
            seconds=round(time.monotonic() - self._started, 3),
            cache_dir=self._cache.root,
            jits={"deep_gemm": counts, **others.counts(self._others_compiled)},
            uploaded=uploaded,
            gaps=tuple(dict.fromkeys(line for lines in gaps for line in lines)),
            left_to_server=others.left_to(self.plans),
            names=tuple(dict.fromkeys(plan.title for plan in self.plans)),
        )

    def _require_whole(self, result: BakeResult) -> None:
        if result.gaps and not self._options.allow_partial:
            gaps = "".join(f"\n  - {gap}" for gap in result.gaps)
            raise IncompleteError(
                "the cache is incomplete, though all the rest was baked. --allow-partial accepts these gaps, and the "
                f"server then compiles what it lacks:{gaps}",
                result,
            )
        if (store := self._options.store) and store.lacking and not self._options.for_server:
            why = store.remote.failure or "takes only what this machine would build, and the cache is read-only"
            raise IncompleteError(
                f"the cache is whole, but {len(store.lacking)} objects were not uploaded: the store {store.remote} "
                f"{why}. Bake again to upload them, or give --remote-read-only.",
                result,
            )
