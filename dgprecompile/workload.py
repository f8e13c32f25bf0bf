"""Plans, grouped by the environment that they are for, and how much of them a cache already holds."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dgprecompile._warmup import MSet, Shape
from dgprecompile.cache.entries import Health
from dgprecompile.cache.manifests import Manifest, sources_of
from dgprecompile.cache.store import Cache
from dgprecompile.engines.folders import cache_folder
from dgprecompile.environment.fingerprint import Setup, find_setup
from dgprecompile.errors import InputError
from dgprecompile.kernels import Sweep
from dgprecompile.planning.plan import Plan

CacheDir = str | os.PathLike[str] | None


@dataclass
class Workload:
    """Plans that share a fingerprint, so that they share their discovery too."""

    setup: Setup
    plans: list[Plan] = field(default_factory=list)
    requests: dict[Shape, MSet] = field(default_factory=dict)
    sweeps: dict[Shape, Sweep] = field(default_factory=dict)
    health: dict[str, Health] = field(default_factory=dict)

    def survey(self, cache: Cache) -> None:
        """Take what the manifests know, and check the files that they name."""
        self.sweeps = cache.known(self.setup.fingerprint, self.requests)
        self.health = cache.inspect(self.sources)

    @property
    def sources(self) -> dict[str, str]:
        return sources_of(self.sweeps.values())

    def undiscovered(self) -> dict[Shape, MSet]:
        return {shape: left for shape, ms in self.requests.items() if (left := ms - self.sweeps[shape].ms)}

    def manifests(self) -> list[Manifest]:
        return [
            Manifest(self.setup.fingerprint, plan.deployment, tuple(self.sweeps_for(plan).values()))
            for plan in self.plans
        ]

    def sweeps_for(self, plan: Plan) -> dict[Shape, Sweep]:
        return {shape: self.sweeps[shape].within(ms) for shape, ms in plan.requests.items()}


def as_list(plans: Plan | Iterable[Plan]) -> list[Plan]:
    listed = [plans] if isinstance(plans, Plan) else list(plans)
    if not listed or not all(isinstance(plan, Plan) for plan in listed):
        raise InputError("expected a plan from dgprecompile.plan(), or several.")
    return listed


def group(plans: Sequence[Plan]) -> list[Workload]:
    """An empty plan needs nothing, not even DeepGEMM."""
    workloads: dict[str, Workload] = {}
    for plan in (plan for plan in plans if plan.shapes):
        setup = find_setup(plan.engine, plan.gpu)
        workload = workloads.setdefault(setup.fingerprint.key, Workload(setup))
        workload.plans.append(plan)
        for shape, ms in plan.requests.items():
            workload.requests[shape] = workload.requests.get(shape, MSet()) | ms
    return list(workloads.values())


def open_cache(cache_dir: CacheDir, plans: Sequence[Plan], workloads: Sequence[Workload]) -> Cache:
    """The folder that was asked for, or else the one that the engine will read."""
    if cache_dir is None:
        folders = sorted({cache_folder(engine) for engine in {plan.engine for plan in plans}})
        if len(folders) > 1:
            raise InputError(f"the engines read different caches ({' and '.join(folders)}). Name one with --cache-dir.")
        cache_dir = folders[0]
    return Cache.open(os.fspath(cache_dir), workloads[0].setup.library.jit if workloads else "old")
