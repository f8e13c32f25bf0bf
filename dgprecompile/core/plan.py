"""The work, as data."""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

from dgprecompile.core.gpus import Gpu
from dgprecompile.core.warmup import MSet, Shape, load_bytes, memory_bytes


@dataclass(frozen=True)
class PlannedShape:
    shape: Shape
    ms: MSet  # contiguous kinds are called for the multiples of DeepGEMM's alignment among these
    layers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan:
    """Every shape that a deployment calls, and for which Ms. Make one with `dgprecompile.plan`."""

    engine: str
    gpu: Gpu
    shapes: tuple[PlannedShape, ...]
    deployment: str = ""
    not_covered: tuple[str, ...] = ()  # DeepGEMM kernels that may still compile while serving
    not_deep_gemm: tuple[str, ...] = ()  # GEMMs that the engine runs elsewhere
    ignored_flags: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()  # why it may be incomplete: the name of an unknown flag, or a sentence
    cache_variables: tuple[tuple[str, str | None], ...] = field(default=(), repr=False)  # given to the server alone

    @property
    def requests(self) -> dict[Shape, MSet]:
        return {planned.shape: planned.ms for planned in self.shapes}

    def load_bytes(self, shape: Shape, m: int) -> int:
        return load_bytes(shape, m, *self.gpu.target)

    def to_json(self, memory_budget: int | None = None) -> dict[str, Any]:
        return {
            "engine": self.engine,
            "gpu": self.gpu.name,
            "architecture": self.gpu.spec,
            "deployment": self.deployment,
            "shapes": [self._describe(planned, memory_budget) for planned in self.shapes],
            "not_covered": list(self.not_covered),
            "not_deep_gemm": list(self.not_deep_gemm),
            "ignored_flags": list(self.ignored_flags),
            "unchecked": list(self.unchecked),
        }

    def _describe(self, planned: PlannedShape, budget: int | None) -> dict[str, Any]:
        shape, top = planned.shape, planned.ms.last
        loadable = top
        if budget is not None:
            loadable = bisect_right(range(1, top + 1), budget, key=lambda m: self.load_bytes(shape, m))
        return {
            **shape.to_json(),
            "layers": list(planned.layers),
            "min_m": planned.ms.first,
            "max_m": top,
            "m_count": len(planned.ms),
            "ms": str(planned.ms),
            "memory_bytes": memory_bytes(shape, top, *self.gpu.target),
            "load_bytes": self.load_bytes(shape, top),
            "loadable_max_m": loadable,
        }
