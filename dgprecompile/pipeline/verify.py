"""`verify`: proves that a cache will be hit, and says why if it will not."""

import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import MANIFESTS, Manifest
from dgprecompile.cache.writer import Writer
from dgprecompile.core.errors import SetupError
from dgprecompile.core.plan import Plan
from dgprecompile.core.progress import Progress
from dgprecompile.core.warmup import MSet, Shape
from dgprecompile.discovery.driver import discover
from dgprecompile.host.gpu import present_gpu
from dgprecompile.host.resources import default_jobs, shortages_explained
from dgprecompile.pipeline import cautions
from dgprecompile.pipeline.builders import deep_gemm, rehearsed
from dgprecompile.pipeline.builders.entries import Baked, Entries
from dgprecompile.pipeline.folders import CacheDir, cache_for, caches_elsewhere
from dgprecompile.pipeline.gpu_check import errors_on_gpu
from dgprecompile.pipeline.graph_check import compare_graphs
from dgprecompile.pipeline.learning import Learning
from dgprecompile.pipeline.nearest import differences, nearest_inventory
from dgprecompile.pipeline.options import Options
from dgprecompile.pipeline.rehearsing import answered, is_open, looked_up, request_for
from dgprecompile.pipeline.survey import Survey, roots_of, survey
from dgprecompile.pipeline.targets import BakeTarget, Inspection, as_list, group, inspect_cache, raise_for_given
from dgprecompile.planning.planner import gpu_not_named

# Right results differ from fp32 by bf16's rounding, about 0.002.
TOLERANCE = 0.01


@dataclass(frozen=True)
class VerifyResult:
    kernels: int
    missing: int
    corrupt: int
    wrong: int  # kernels whose result on the GPU differs from torch's
    checked_on_gpu: int
    problems: tuple[str, ...]  # each kernel that is missing, corrupt or wrong, and each gap that is not accepted
    differences: tuple[str, ...]  # between this environment and plan, and what was baked
    seconds: float
    cache_dir: Path
    jits: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False)  # the counts of each JIT
    gaps: tuple[str, ...] = ()  # why the server may compile even if no kernel is missing
    left_to_server: tuple[str, ...] = ()
    names: tuple[str, ...] = ()  # of the deployments
    compared_graphs: int = 0  # that a real server compiled for itself

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(
    plans: Plan | Iterable[Plan],
    cache_dir: CacheDir = None,
    *,
    jobs: int | None = None,
    on_gpu: bool = False,
    progress: Progress | None = None,
    allow_partial: bool = False,
) -> VerifyResult:
    """Make every call of `plans` in a fresh process that cannot compile, and check each entry's contents.

    Manifests prove nothing here, and the cache is only read. With `on_gpu`, each
    kernel also runs on random data and is compared with torch. A gap in a plan is a problem, unless
    `allow_partial` accepts it.
    """
    options = Options(jobs, progress=progress, allow_partial=allow_partial)
    return Verification(as_list(plans), cache_dir, options).run(on_gpu)


class Verification:
    """One run of `verify`. With a store in `options`, it checks what a node with empty caches would fetch from it."""

    def __init__(self, plans: list[Plan], cache_dir: CacheDir, options: Options) -> None:
        self.plans, self._cache_dir, self._options = plans, cache_dir, options
        self._states: dict[str, str] = {}
        self._problems: dict[str, str] = {}
        self._differences: list[str] = []
        self._checked: set[str] = set()
        self._rejected: dict[Shape, str] = {}

    def run(self, on_gpu: bool, server: Sequence[str] = ()) -> VerifyResult:
        """With a `server`'s command, that is started too, to compare its graphs with the baked ones."""
        started, store, compared, differing = time.monotonic(), self._options.store, 0, list[str]()
        if any(plan.gpu_assumed for plan in self.plans):
            raise gpu_not_named()
        with tempfile.TemporaryDirectory(prefix="dgprecompile-") if store else nullcontext(self._cache_dir) as folder:
            self.plans = [self._answered(plan, folder) for plan in self.plans]
            cautions.require_kernels(self.plans)
            cache, targets = cache_for(self.plans, folder), group(self.plans)
            for target in targets if on_gpu else ():
                _require_gpu(target)
            for target in targets:
                self._check(cache, target, on_gpu)
            raise_for_given(self.plans, self._rejected)
            others, gaps = Survey([], {}, []), list(self._rejected.values())
            for plan in self.plans:
                own = self._survey(cache, plan) if plan.all_jits and not plan.failures else None
                gaps += () if is_open(plan) else plan.gaps  # the bake's rehearsal may close them
                gaps += [*cautions.of_the_machine(plan), *(own.gaps if own else ())]
                gaps += [] if store else cautions.of_the_folders(plan, cache, own)
                others += own or Survey([], {}, [])
                if own and not store:
                    learned = Learning(cache, plan).survey()
                    others += learned if cautions.is_mended(plan) else learned.as_it_lies()
            if server and not (self._problems or others.problems):
                compared, differing = compare_graphs(server, self.plans[0].inputs.engine, cache, others.health)
        if store and (self._problems or others.problems):
            if store.remote.failure:  # it may well have them
                raise store.remote.error()
            store.warn_if_empty()
        missing, corrupt, wrong = (list(self._states.values()).count(s) for s in ("missing", "corrupt", "wrong"))
        counts = {"kernels": len(self._states), "missing": missing, "corrupt": corrupt}
        gaps, problems = list(dict.fromkeys(gaps)), (*self._problems.values(), *others.problems, *differing)
        return VerifyResult(
            len(self._states),
            missing,
            corrupt,
            wrong,
            checked_on_gpu=len(self._checked),
            problems=(*(() if self._options.allow_partial else gaps), *problems),
            differences=tuple(dict.fromkeys(self._differences)),
            seconds=round(time.monotonic() - started, 3),
            cache_dir=cache.root,
            jits={"deep_gemm": counts, **others.counts()},
            gaps=tuple(gaps),
            left_to_server=others.left_to(self.plans),
            names=tuple(dict.fromkeys(plan.title for plan in self.plans)),
            compared_graphs=compared,
        )

    def _check(self, cache: Cache, target: BakeTarget, on_gpu: bool) -> None:
        options = self._options
        # DeepGEMM looks the entries up itself, through links: a miss would otherwise write into the real cache.
        # Any other that it asks for is examined afterwards.
        health = inspect_cache(cache, target).health
        usable = {entry: cache.locate(entry).folder for entry in health if health[entry].usable}
        with shortages_explained(), target.stack.children() as children:
            search = partial(
                discover, progress=options.progress, present=usable, on_rejected=self._rejected.__setitem__
            )
            jobs = options.jobs or default_jobs()
            found = inspect_cache(
                cache, target, search(children, target.stack, target.requests, jobs) if target.requests else {}
            )
            if options.store:
                with Writer(cache) as writer:
                    found = deep_gemm.fetch(Entries(cache, target.stack, options, Baked()), writer, found)
            for shape, kernels in found.maps.items():
                for entry, (m, _) in kernels.first_calls().items():
                    self._states.setdefault(entry, (own := found.health[entry]).state)
                    if not own.usable:
                        self._problems.setdefault(entry, f"{entry} ({shape}, M = {m}): {own.reason or 'missing'}")
            if not options.store and any(own.state == "missing" for own in found.health.values()):
                self._differences += _misleading_manifests(cache, found) or _differences(cache, target)
            if on_gpu and not self._problems:
                for entry, error in errors_on_gpu(children, cache, found.without(target.fixed)).items():
                    self._checked.add(entry)
                    if not error <= TOLERANCE:
                        self._states[entry] = "wrong"
                        self._problems[entry] = f"{entry}: its result is off by {error:.3g} of its norm"

    def _answered(self, plan: Plan, folder: CacheDir) -> Plan:
        """The plan with the engine's answer. That is not waited for where the other JITs' bake is lacking anyway."""
        plan = looked_up(plan, folder, self._options.store)
        if is_open(plan) and not (plan.all_jits and self._artifacts(cache_for([plan], folder), plan).unbaked):
            return answered(plan, folder, keep=False)
        return plan

    def _artifacts(self, cache: Cache, plan: Plan) -> Survey:
        if store := self._options.store:
            return rehearsed.look_up(cache, plan, {jit: cache.root / jit for jit in roots_of(plan)}, store)
        found = survey(cache, plan, roots_of(plan))
        return found if cautions.is_mended(plan) else found.as_it_lies()

    def _survey(self, cache: Cache, plan: Plan) -> Survey:
        found, inputs = self._artifacts(cache, plan), request_for(plan).inputs_for_other_jits
        if found.unbaked and (other := nearest_inventory(cache, plan, inputs, self._options.store)):
            self._differences += differences(inputs, other)
        return found


def _require_gpu(target: BakeTarget) -> None:
    present = present_gpu()
    if present is None or present.spec != target.stack.gpu.spec:
        found = f"{present.name} ({present.spec})" if present else "no GPU"
        raise SetupError(f"found {found}; --on-gpu needs the plan's {target.stack.gpu.spec}. Leave it out here.")


def _misleading_manifests(cache: Cache, found: Inspection) -> list[str]:
    """A message for each manifest that omits a missing kernel. A bake trusts the list, so would never build it."""
    lines = []
    for path, manifest in cache.files(MANIFESTS).items():
        if isinstance(manifest, Manifest) and manifest.fingerprint == found.target.stack.fingerprint:
            lacking = {
                entry
                for listed in manifest.maps
                if listed.shape in found.maps
                for entry, (m, _) in found.maps[listed.shape].within(listed.ms).first_calls().items()
                if m in listed.ms and entry not in listed.sources and not found.health[entry].usable
            }
            if lacking:
                lines.append(
                    f"{path} does not list {len(lacking)} of the kernels that its Ms need, so a bake would skip "
                    "them: delete that file before you bake"
                )
    return lines


def _differences(cache: Cache, target: BakeTarget) -> list[str]:
    manifests, fingerprint = cache.kept(MANIFESTS), target.stack.fingerprint
    if not manifests:
        return [f"nothing was baked into {cache.root}", *caches_elsewhere(cache)]

    def distance(index: int) -> tuple[bool, int]:
        shared = any(kernels.shape in target.requests for kernels in manifests[index].maps)
        return not shared, len(fingerprint.differences(manifests[index].fingerprint))

    nearest = manifests[min(range(len(manifests)), key=distance)].fingerprint
    baked: dict[Shape, MSet] = {}
    for kernels in (kernels for manifest in manifests if manifest.fingerprint == nearest for kernels in manifest.maps):
        baked[kernels.shape] = baked.get(kernels.shape, MSet()) | kernels.ms
    found = fingerprint.differences(nearest)
    for shape, ms in target.requests.items():
        if shape not in baked:
            found.append(f"shape: {shape} was not baked")
        elif extra := ms - baked[shape]:
            found.append(
                f"M range: {shape} needs {len(extra)} more Ms within {extra.first}..{extra.last}; "
                f"the bake has {len(baked[shape])}, up to {baked[shape].last}"
            )
    return found or ["nothing differs from the bake: entries were deleted, or a shard was not imported"]
