"""Turns off the compilers beside DeepGEMM's. Their kernels would not run, and DeepGEMM's calls go by sizes alone."""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from dgprecompile.core.stubs import Nothing, Stub, returning


def _triton_queries(utils: Any) -> Any:
    def properties(device: int) -> dict[str, int]:
        gpu = sys.modules["torch"].cuda.get_device_properties(device)
        sizes = {"max_shared_mem": gpu.shared_memory_per_block_optin, "max_num_regs": 1 << 16, "warpSize": 32}
        return {**sizes, "multiprocessor_count": gpu.multi_processor_count}

    return lambda: SimpleNamespace(get_device_properties=properties)


def _tilelang_jit(function: Any = None, **options: Any) -> Any:
    return _tilelang_jit if function is None else Nothing()


def _without_sources(jit_spec: Any) -> Any:
    """By now FlashInfer's `jit` package has its generators, and nothing outside it has taken copies of them."""
    for name, module in list(sys.modules.items()):
        for key in list(vars(module)) if name.startswith("flashinfer.jit") and type(module) is ModuleType else ():
            if key.startswith("gen_trtllm") or key == "setup_cubin_loader":
                setattr(module, key, Nothing())
    return jit_spec


def _fallback_tactic(choose_one: Any) -> Any:
    return lambda tuner, name, runners, *args, **kwargs: (runners[0], -1)


def _capture_info(original: Any) -> Any:
    def ask(stream: Any) -> tuple[Any, ...]:
        runtime, capturing = (
            sys.modules["cuda.bindings.runtime"],
            sys.modules["torch"].cuda.is_current_stream_capturing(),
        )
        return runtime.cudaError_t(0), runtime.cudaStreamCaptureStatus(int(capturing)), 1, None, [], [], 0

    return ask


_COMPILES = "it would compile a kernel that never runs"

STUBS = [
    Stub("triton.backends.nvidia.driver:CudaUtils", _triton_queries, "it would compile a library to ask the driver"),
    Stub("triton.runtime.jit:JITFunction.run", returning(Nothing()), _COMPILES),
    Stub("triton.runtime.autotuner:Autotuner.run", returning(Nothing()), "it would time kernels that never run"),
    Stub("tilelang:jit", lambda _: _tilelang_jit, _COMPILES),
    Stub("cutlass.cute:compile", lambda _: Nothing(), _COMPILES),
    Stub("flashinfer.jit.core:JitSpec.build_and_load", returning(Nothing()), _COMPILES),
    Stub("flashinfer.jit:JitSpec", _without_sources, "some modules download their parts just to be described"),
    Stub("flashinfer.autotuner:AutoTuner.choose_one", _fallback_tactic, "it would time kernels that never run"),
    Stub("cuda.bindings.runtime:cudaStreamGetCaptureInfo", _capture_info, "it has a CUDA runtime of its own"),
]
