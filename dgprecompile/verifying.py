"""Proves that a cache will be hit, and says why if it will not."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from dgprecompile import gpus
from dgprecompile._warmup import MSet, Shape
from dgprecompile.cache.store import Cache
from dgprecompile.cache.survey import caches_elsewhere
from dgprecompile.discovery.driver import discover
from dgprecompile.environment.resources import default_jobs
from dgprecompile.errors import SetupError
from dgprecompile.gpu_check import errors_on_gpu
from dgprecompile.planning.plan import Plan
from dgprecompile.processes import Crew
from dgprecompile.progress import Progress
from dgprecompile.workload import CacheDir, Workload, as_list, group, open_cache

# Right results differ from fp32 by bf16's rounding, about 0.002.
TOLERANCE = 0.01


@dataclass(frozen=True)
class VerifyResult:
    kernels: int
    missing: int
    corrupt: int
    wrong: int  # kernels whose result on the GPU differs from torch's
    checked_on_gpu: int
    problems: tuple[str, ...]  # one for each kernel that is missing, corrupt or wrong
    differences: tuple[str, ...]  # between this environment and plan, and what was baked
    seconds: float
    cache_dir: Path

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
) -> VerifyResult:
    """Make every call of `plans` in a fresh process that cannot compile, and check each entry's contents.

    Manifests play no part, except to explain a miss, and the cache is only read. With `on_gpu`, each
    kernel also runs on random data and is compared with torch.
    """
    started = time.monotonic()
    listed = as_list(plans)
    workloads = group(listed)
    cache = open_cache(cache_dir, listed, workloads)
    for workload in workloads if on_gpu else ():
        present = gpus.present()
        if present is None or present.spec != workload.setup.gpu.spec:
            found = f"{present.name} ({present.spec})" if present else "no GPU"
            raise SetupError(f"found {found}; --on-gpu needs the plan's {workload.setup.gpu.spec}. Leave it out here.")

    states: dict[str, str] = {}
    problems: dict[str, str] = {}
    differences: list[str] = []
    checked: set[str] = set()
    names = cache.reachable_names()
    # DeepGEMM looks the entries up itself, through links: a miss would otherwise write into the real cache.
    usable = {e: cache.locate(e) for e, health in cache.inspect(dict.fromkeys(names)).items() if health.usable}
    for workload in workloads:
        with Crew() as crew:
            workload.sweeps = discover(
                crew, workload.setup, workload.requests, jobs or default_jobs(), progress=progress, present=usable
            )
            workload.health = cache.inspect(workload.sources)
            for shape, sweep in workload.sweeps.items():
                for entry, (m, _) in sweep.first_calls().items():
                    health = workload.health[entry]
                    states.setdefault(entry, health.state)
                    if not health.usable:
                        problems.setdefault(entry, f"{entry} ({shape}, M = {m}): {health.reason or 'missing'}")
            if any(health.state == "missing" for health in workload.health.values()):
                differences += _differences(cache, workload)
            if on_gpu and not problems:
                for entry, error in errors_on_gpu(crew, cache, workload).items():
                    checked.add(entry)
                    if not error <= TOLERANCE:
                        states[entry] = "wrong"
                        problems[entry] = f"{entry}: its result is off by {error:.3g} of its norm"
    missing, corrupt, wrong = (list(states.values()).count(state) for state in ("missing", "corrupt", "wrong"))
    return VerifyResult(
        kernels=len(states),
        missing=missing,
        corrupt=corrupt,
        wrong=wrong,
        checked_on_gpu=len(checked),
        problems=tuple(problems.values()),
        differences=tuple(dict.fromkeys(differences)),
        seconds=round(time.monotonic() - started, 3),
        cache_dir=cache.root,
    )


def _differences(cache: Cache, workload: Workload) -> list[str]:
    manifests, fingerprint = cache.manifests()[0], workload.setup.fingerprint
    if not manifests:
        return [f"nothing was baked into {cache.root}", *caches_elsewhere(cache)]

    def distance(index: int) -> tuple[bool, int]:
        shared = any(sweep.shape in workload.requests for sweep in manifests[index].sweeps)
        return not shared, len(fingerprint.differences(manifests[index].fingerprint))

    nearest = manifests[min(range(len(manifests)), key=distance)].fingerprint
    baked: dict[Shape, MSet] = {}
    for sweep in (sweep for manifest in manifests if manifest.fingerprint == nearest for sweep in manifest.sweeps):
        baked[sweep.shape] = baked.get(sweep.shape, MSet()) | sweep.ms
    found = fingerprint.differences(nearest)
    for shape, ms in workload.requests.items():
        if shape not in baked:
            found.append(f"shape: {shape} was not baked")
        elif extra := ms - baked[shape]:
            found.append(
                f"M range: {shape} needs {len(extra)} more Ms within {extra.first}..{extra.last}; "
                f"the bake has {len(baked[shape])}, up to {baked[shape].last}"
            )
    return found or ["nothing differs from the bake: entries were deleted, or a shard was not imported"]
