"""A plan: the shapes that a deployment calls, and the Ms of each, as plain data."""

import json
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

from dgprecompile.core.gpus import Gpu
from dgprecompile.core.kernels import KernelMap
from dgprecompile.core.rehearsal import Rehearsal
from dgprecompile.core.variables import Changes
from dgprecompile.core.warmup import MSet, Shape, load_bytes, memory_bytes


@dataclass(frozen=True)
class PlannedShape:
    shape: Shape
    ms: MSet  # contiguous kinds are called for the multiples of DeepGEMM's alignment among these
    layers: tuple[str, ...] = ()  # or the functions, where the rules do not have the shape
    source: str = "rules"  # or "engine", or "rules+engine"


@dataclass(frozen=True)
class Plan:
    """Every shape that a deployment calls, and for which Ms. Make one with `dgprecompile.plan`. It can be pickled."""

    engine: str
    gpu: Gpu
    shapes: tuple[PlannedShape, ...]
    deployment: str = ""
    not_covered: tuple[str, ...] = ()  # kernels that may still compile while serving
    not_deep_gemm: tuple[str, ...] = ()  # GEMMs that the engine runs elsewhere
    ignored_flags: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()  # why it may be incomplete: the name of an unknown flag, or a sentence
    cache_variables: Changes = field(default=(), repr=False)  # given to the server alone, and choose or use its cache
    stack_variables: Changes = field(default=(), repr=False)  # given to the server alone, for DeepGEMM and nvcc
    model: str | None = None
    name: str = ""  # as a file of deployments gives it
    unknown: tuple[str, ...] = ()  # values in the deployment's own text that are not known, and may change kernels
    engine_assumed: bool = False  # none was named or is installed, as for a server of one's own
    gpu_assumed: bool = False  # none was named, recorded or present
    source: str = "rules"  # or "engine", or "rules+engine"
    replays: tuple[PlannedShape, ...] = ()  # calls of the engine's that no kind stands for
    rehearsals: tuple[Rehearsal, ...] = field(default=(), repr=False, compare=False)
    inputs: Any = field(default=None, repr=False, compare=False)  # all that a rehearsal of it needs
    other_servers: tuple["Plan", ...] = field(default=(), repr=False)  # that the same command starts
    left_to_server: tuple[str, ...] = ()  # work of the other JITs that its flags ask for, and that no bake can do

    @property
    def title(self) -> str:
        """The name under which a cache and a store have it on record."""
        return self.name or self.deployment

    @property
    def all_jits(self) -> bool:
        """Whether the plan also covers the other JITs' caches."""
        return bool(self.inputs and self.inputs.all_jits)

    @property
    def requests(self) -> dict[Shape, MSet]:
        return {planned.shape: planned.ms for planned in (*self.shapes, *self.replays)}

    @property
    def fixed(self) -> dict[Shape, KernelMap]:
        """The kernels that the engine asked for through functions that cannot be replayed."""
        return {kernels.shape: kernels for rehearsal in self.rehearsals for kernels in rehearsal.fixed}

    @property
    def only_engine(self) -> tuple[str, ...]:
        """The functions whose kernels are baked, though they are not among the shapes."""
        shapes = [*(planned.shape for planned in self.replays), *self.fixed]
        return tuple(sorted({json.loads(shape.template)["function"] for shape in shapes}))

    @property
    def failures(self) -> tuple[str, ...]:
        """The errors of rehearsals that stopped part way. With any, the plan is incomplete."""
        return tuple(rehearsal.failure for rehearsal in self.rehearsals if rehearsal.failure)

    @property
    def doubts(self) -> list[str]:
        """What may change kernels and is unchecked or unknown, with the ignored flags joined in one sentence."""
        ignored = set(self.ignored_flags)
        flags = [line for line in self.unchecked if line in ignored]
        unknown = [f"unknown to the rules, and may change kernels: {' '.join(flags)}"] if flags else []
        return [*unknown, *(line for line in self.unchecked if line not in ignored), *self.unknown]

    @property
    def gaps(self) -> tuple[str, ...]:
        """Why the server may compile a kernel even when all of the plan is baked."""
        return (*(f"not covered: {line}" for line in self.not_covered), *(f"unchecked: {line}" for line in self.doubts))

    def load_bytes(self, shape: Shape, m: int) -> int:
        return load_bytes(shape, m, *self.gpu.target)

    def to_json(self, memory_budget: int | None = None) -> dict[str, Any]:
        return {
            "engine": self.engine,
            "gpu": self.gpu.name,
            "gpu_assumed": self.gpu_assumed,
            "architecture": self.gpu.spec,
            "name": self.title,
            "deployment": self.deployment,
            "source": self.source,
            "shapes": [self._describe(planned, memory_budget) for planned in self.shapes],
            "only_engine": list(self.only_engine),
            "not_covered": list(self.not_covered),
            "not_deep_gemm": list(self.not_deep_gemm),
            "ignored_flags": list(self.ignored_flags),
            "unchecked": [*self.unchecked, *self.unknown],
        }

    def _describe(self, planned: PlannedShape, budget: int | None) -> dict[str, Any]:
        shape, top = planned.shape, planned.ms.last
        loadable = top
        if budget is not None:
            loadable = bisect_right(range(1, top + 1), budget, key=lambda m: self.load_bytes(shape, m))
        return {
            **shape.to_json(),
            "gpu": self.gpu.name,
            "layers": list(planned.layers),
            "source": planned.source,
            "min_m": planned.ms.first,
            "max_m": top,
            "m_count": len(planned.ms),
            "ms": str(planned.ms),
            "memory_bytes": memory_bytes(shape, top, *self.gpu.target),
            "load_bytes": self.load_bytes(shape, top),
            "loadable_max_m": loadable,
        }
