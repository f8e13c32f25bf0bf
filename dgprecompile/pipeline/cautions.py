"""Reasons why a server will miss a cache that is baked without fault."""

import os
import platform
from collections.abc import Sequence

from dgprecompile.core.errors import SetupError
from dgprecompile.core.plan import Plan
from dgprecompile.engines import choose_engine, find_library
from dgprecompile.pipeline.folders import CacheDir, variables_of


def require_kernels(plans: Sequence[Plan]) -> None:
    """An older DeepGEMM would fail in discovery, with a message that blames the dry device."""
    for plan in (plan for plan in plans if plan.shapes and plan.gpu.major > 10):
        library, header = find_library(plan.engine), plan.gpu.architecture.gemm_header
        if not os.path.isfile(f"{library.folder}/include/deep_gemm/impls/{header}.cuh"):
            raise SetupError(
                f"DeepGEMM {library.version} has no kernels for {plan.gpu.name} ({plan.gpu.spec}). "
                "Install the later release that the server uses."
            )


def other_host(plans: Sequence[Plan]) -> list[str]:
    here = platform.machine()
    return [
        f"{name} has an aarch64 host, and this one is {here}. This DeepGEMM puts all of `nvcc --version` in its keys, "
        "and that differs between the two, so the server will not hit this bake. Bake on an aarch64 machine, "
        "which needs no GPU, or share a store with the server (--remote), from which it can reuse the machine code."
        for name in dict.fromkeys(
            plan.gpu.name
            for plan in plans
            if plan.shapes and plan.gpu.arm_host and here != "aarch64"
            if find_library(plan.engine).jit.whole_version_in_key
        )
    ]


def unexpanded_tildes(plans: Sequence[Plan], cache_dir: CacheDir) -> list[str]:
    """Engines expand `~` in their root folders, but hand DeepGEMM's own to it as it is."""
    found = []
    for plan in plans:
        engine = choose_engine(plan.engine)
        for name, value in variables_of(plan).items():
            # SGLang has two prefixes for one variable.
            if name.partition("_")[2] != engine.cache_variable.partition("_")[2] or f":{value}".count(":~") == 0:
                continue
            meant = _absolute(value)
            if cache_dir is None or _absolute(os.fspath(cache_dir)) == meant:
                found.append(
                    f"{name} is {value!r}, and {engine.title} does not expand `~`, so the server will miss this "
                    f"cache. Set {name}={meant}"
                )
    return list(dict.fromkeys(found))


def _absolute(setting: str) -> str:
    return ":".join(os.path.abspath(os.path.expanduser(root)) for root in setting.split(":"))
