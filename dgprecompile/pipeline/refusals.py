"""Chooses the JITs whose compiles `run --on-miss error` refuses."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from dgprecompile.cache.local import Cache
from dgprecompile.core.errors import DgprecompileError
from dgprecompile.core.plan import Plan
from dgprecompile.engines.left_out import for_other_jits
from dgprecompile.host.library import package_folder
from dgprecompile.jits import OTHER_JITS
from dgprecompile.pipeline.rehearsing import request_for
from dgprecompile.pipeline.survey import roots_of, survey


def refused_jits(baked: Iterable[tuple[Plan, Cache]]) -> list[str]:
    """DeepGEMM, and each other JIT of which every plan's bake has left nothing to the server but its tuning."""
    covered = [_covered(plan, cache) for plan, cache in baked]
    return ["deep_gemm", *(jit for jit in OTHER_JITS if covered and all(jit in own for own in covered))]


def _covered(plan: Plan, cache: Cache) -> set[str]:
    """An earlier bake with --all-jits counts, even if `run` was not given that."""
    if not (plan.inputs and package_folder(plan.engine)):
        return set()
    with suppress(DgprecompileError):  # then no rehearsal has run either
        inputs = plan.inputs
        left = for_other_jits(inputs.engine, inputs.flags, inputs.config, request_for(plan).variables, inputs.folder)
        for multi_gpu_graphs in () if left.not_covered else (True, False):
            own = replace(plan, inputs=replace(inputs, multi_gpu_graphs=multi_gpu_graphs))
            if not (found := survey(cache, own, roots_of(plan))).unbaked:
                return found.whole_jits - {line.partition(":")[0] for line in left.left_to_server}
    return set()
