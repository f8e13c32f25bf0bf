"""Hooks each JIT as it is imported. A module here has `HOOKS`, with a function for each module that it patches."""

import importlib
from functools import cache
from types import ModuleType

from dgprecompile.core.imports import AfterImport

# The modules that have hooks, and the file here that holds them.
_HOMES = {
    "triton": (
        "triton.compiler.compiler",
        "triton.runtime.autotuner",
        "triton.runtime.build",
        "triton.backends.nvidia.driver",
    ),
    "flashinfer": (
        "flashinfer.jit.core",
        "flashinfer.autotuner",
        "flashinfer.autotune_cache",
        "sglang.srt.model_executor.runner.flashinfer_autotune",
        "vllm.model_executor.warmup.flashinfer_autotune_cache",
    ),
    "sglang": ("sglang.kernels.jit.utils.compile.loader", "sglang.jit_kernel.utils.compile"),
    "tilelang": ("tilelang.jit", "tilelang.cache.kernel_cache"),
    "cute_dsl": ("cutlass.base_dsl.compiler",),
    "humming": ("humming.jit.compiler", "humming.jit.runtime"),
    "torch_compile": (
        "torch._inductor.compile_fx",
        "torch._inductor.codecache",
        "torch._functorch._aot_autograd.autograd_cache",
        "torch._inductor.runtime.autotune_cache",
        "torch._inductor.runtime.triton_heuristics",
    ),
    "vllm": ("vllm.compilation.wrapper", "vllm.compilation.decorators", "vllm.model_executor.models.registry"),
}
_HOME_OF = {module: home for home, modules in _HOMES.items() for module in modules}


@cache
def install() -> None:
    """Call it before a JIT's `patch_server`, so that a baked kernel never gets as far as a hook."""
    AfterImport(_HOME_OF, _hook)


def _hook(module: ModuleType) -> None:
    from dgprecompile.monitor.hooks.wrapping import forgiven

    with forgiven(module.__name__):
        importlib.import_module(f"{__name__}.{_HOME_OF[module.__name__]}").HOOKS[module.__name__](module)
