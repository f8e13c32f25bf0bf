"""Groups plans by the stack that they are for, and checks how much of them a cache already holds."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from dgprecompile.cache.artifacts import Health
from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import Manifest, sources_of
from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.core.fingerprint import Fingerprint
from dgprecompile.core.gpus import KNOWN
from dgprecompile.core.kernels import KernelMap
from dgprecompile.core.plan import Plan
from dgprecompile.core.warmup import MSet, Shape
from dgprecompile.engines import find_library, find_stack
from dgprecompile.host.stack import Stack, fingerprint_of
from dgprecompile.host.toolchain import find_toolchain
from dgprecompile.planning.planner import each_server


class BakeTarget(NamedTuple):
    """Plans that share a fingerprint, so that they share their discovery too."""

    stack: Stack
    plans: list[Plan]
    requests: dict[Shape, MSet]
    fixed: dict[Shape, KernelMap]  # kernels that no call of ours leads to

    @property
    def everything(self) -> dict[Shape, MSet]:
        return self.requests | {shape: kernels.ms for shape, kernels in self.fixed.items()}


class Inspection(NamedTuple):
    """The kernels that a target is known to need, and the state of their files."""

    target: BakeTarget
    maps: dict[Shape, KernelMap]
    health: dict[str, Health]

    @property
    def sources(self) -> dict[str, str]:
        return sources_of(self.maps.values())

    def undiscovered(self) -> dict[Shape, MSet]:
        return {shape: left for shape, ms in self.target.requests.items() if (left := ms - self.maps[shape].ms)}

    def without(self, shapes: Container[Shape]) -> "Inspection":
        requests = {shape: ms for shape, ms in self.target.requests.items() if shape not in shapes}
        maps = {shape: kernels for shape, kernels in self.maps.items() if shape not in shapes}
        return self._replace(target=self.target._replace(requests=requests), maps=maps)

    def loadable(self, memory_budget: int | None) -> set[str]:
        """The entries whose smallest call fits. A server loads those that only the engine calls at their first use."""
        return {
            entry
            for shape in self.target.requests
            for entry, (m, _) in self.maps[shape].first_calls().items()
            if memory_budget is None or self.target.plans[0].load_bytes(shape, m) <= memory_budget
        }

    def manifests(self) -> list[Manifest]:
        manifests = []
        for plan in self.target.plans:
            maps = [self.maps[shape].within(ms) for shape, ms in plan.requests.items() if shape in self.maps]
            if maps := maps + list(plan.fixed.values()):
                manifests.append(Manifest(self.target.stack.fingerprint, plan.title, plan.engine, tuple(maps)))
        return manifests


def inspect_cache(cache: Cache, target: BakeTarget, maps: dict[Shape, KernelMap] | None = None) -> Inspection:
    """Check the files of the kernels in `maps`, or else of those that the manifests know."""
    maps = (cache.known(target.stack.fingerprint, target.requests) if maps is None else maps) | target.fixed
    return Inspection(target, maps, cache.inspect(sources_of(maps.values())))


def reasons_to_miss(engine: str | None, baked: Fingerprint, set_by_command: Collection[str] = ()) -> list[str]:
    """Why this machine would not hit a bake, whatever its GPU. Raises SetupError if it lacks DeepGEMM or nvcc."""
    gpu, changes = KNOWN["h200"], tuple((name, baked.variables.get(name)) for name in set_by_command)
    reasons = fingerprint_of(find_library(engine), find_toolchain(), gpu, changes).differences(baked, gpu=False)
    try:
        find_stack(engine, gpu)
    except SetupError as unfit:
        return reasons or [str(unfit)]
    return reasons


def as_list(plans: Plan | Iterable[Plan]) -> list[Plan]:
    listed = [plans] if isinstance(plans, Plan) else list(plans)
    if not listed or not all(isinstance(plan, Plan) for plan in listed):
        raise InputError("expected a plan from dgprecompile.plan(), or several.")
    return each_server(listed)


def group(plans: Sequence[Plan]) -> list[BakeTarget]:
    """Group plans by their stack's fingerprint. An empty plan is left out: it needs nothing, not even DeepGEMM."""
    targets: dict[str, BakeTarget] = {}
    for plan in (plan for plan in plans if plan.requests or plan.fixed):
        stack = find_stack(plan.engine, plan.gpu, plan.stack_variables)
        target = targets.setdefault(stack.fingerprint.key, BakeTarget(stack, [], {}, {}))
        target.plans.append(plan)
        target.fixed.update(plan.fixed)
        for shape, ms in plan.requests.items():
            target.requests[shape] = target.requests.get(shape, MSet()) | ms
    return list(targets.values())


def raise_for_given(plans: Sequence[Plan], rejected: Mapping[Shape, str]) -> None:
    """Raise InputError if DeepGEMM rejected a shape that the user typed. Any other only leaves the cache incomplete."""
    typed = {planned.shape for plan in plans for planned in plan.shapes if planned.layers == ("--shape",)}
    if reasons := [why for shape, why in rejected.items() if shape in typed]:
        raise InputError("\n".join(reasons))
