"""Proves that a cache will be hit, and says why if it will not."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from dgprecompile.cache.manifests import Manifest
from dgprecompile.cache.store import Cache
from dgprecompile.core.errors import SetupError
from dgprecompile.core.plan import Plan
from dgprecompile.core.progress import Progress
from dgprecompile.core.warmup import MSet, Shape
from dgprecompile.discovery.driver import discover
from dgprecompile.host.gpu import present_gpu
from dgprecompile.host.resources import default_jobs, shortages_explained
from dgprecompile.pipeline import cautions, other_jits
from dgprecompile.pipeline.folders import CacheDir, cache_for, caches_elsewhere
from dgprecompile.pipeline.gpu_check import errors_on_gpu
from dgprecompile.pipeline.settling import settled
from dgprecompile.pipeline.targets import (
    BakeTarget,
    Inspection,
    as_list,
    group,
    inspect_cache,
    raise_for_given,
)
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
    started = time.monotonic()
    listed = as_list(plans)
    if any(plan.gpu_assumed for plan in listed):
        raise gpu_not_named()
    cautions.require_kernels(listed := settled(listed, cache_dir=cache_dir, keep=False))
    cache, targets = cache_for(listed, cache_dir), group(listed)
    for target in targets if on_gpu else ():
        present = present_gpu()
        if present is None or present.spec != target.stack.gpu.spec:
            found = f"{present.name} ({present.spec})" if present else "no GPU"
            raise SetupError(f"found {found}; --on-gpu needs the plan's {target.stack.gpu.spec}. Leave it out here.")

    states: dict[str, str] = {}
    problems: dict[str, str] = {}
    differences: list[str] = []
    checked: set[str] = set()
    rejected: dict[Shape, str] = {}
    for target in targets:
        # DeepGEMM looks the entries up itself, through links: a miss would otherwise write into the real cache.
        # Any other that it asks for is examined afterwards.
        usable = {e: cache.locate(e) for e, health in inspect_cache(cache, target).health.items() if health.usable}
        with shortages_explained(), target.stack.children() as children:
            search = partial(discover, progress=progress, present=usable, on_rejected=rejected.__setitem__)
            maps = search(children, target.stack, target.requests, jobs or default_jobs()) if target.requests else {}
            inspection = inspect_cache(cache, target, maps)
            for shape, kernels in inspection.maps.items():
                for entry, (m, _) in kernels.first_calls().items():
                    health = inspection.health[entry]
                    states.setdefault(entry, health.state)
                    if not health.usable:
                        problems.setdefault(entry, f"{entry} ({shape}, M = {m}): {health.reason or 'missing'}")
            if any(health.state == "missing" for health in inspection.health.values()):
                differences += _misleading_manifests(cache, inspection) or _differences(cache, target)
            if on_gpu and not problems:
                for entry, error in errors_on_gpu(children, cache, inspection.without(target.fixed)).items():
                    checked.add(entry)
                    if not error <= TOLERANCE:
                        states[entry] = "wrong"
                        problems[entry] = f"{entry}: its result is off by {error:.3g} of its norm"
    raise_for_given(listed, rejected)
    missing, corrupt, wrong = (list(states.values()).count(state) for state in ("missing", "corrupt", "wrong"))
    others = other_jits.survey(cache, other_jits.wishes(plan for plan in listed if not plan.failures))
    gaps = [*rejected.values(), *others.gaps]
    for plan in listed:
        gaps += [*plan.gaps, *cautions.of_the_machine(plan), *cautions.of_the_folder(plan, cache)]
    gaps = list(dict.fromkeys(gaps))
    return VerifyResult(
        kernels=len(states),
        missing=missing,
        corrupt=corrupt,
        wrong=wrong,
        checked_on_gpu=len(checked),
        problems=(*(() if allow_partial else gaps), *problems.values(), *others.problems),
        differences=tuple(dict.fromkeys(differences)),
        seconds=round(time.monotonic() - started, 3),
        cache_dir=cache.root,
        jits={"deep_gemm": {"kernels": len(states), "missing": missing, "corrupt": corrupt}, **others.counts()},
        gaps=tuple(gaps),
        left_to_server=tuple(others.left_to_server),
    )


def _misleading_manifests(cache: Cache, found: Inspection) -> list[str]:
    """A bake trusts a manifest's list of kernels, so it never builds one that the list lacks."""
    lines = []
    for path, manifest in cache.manifest_files().items():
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
    manifests, fingerprint = cache.manifests()[0], target.stack.fingerprint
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
