"""CuTe DSL. Its `compile` keeps nothing on disk, so only the kernels that FlashInfer keeps for it are baked."""

import sys
from functools import partial
from typing import Any

from dgprecompile.core.stubs import Nothing, Stub
from dgprecompile.jits.protocol import NEVER_RUNS, Builds, OtherJit


class Cute(OtherJit):
    name, package = "cute_dsl", "cutlass"
    is_baked = False

    def stubs(self, builds: Builds) -> list[Stub]:
        capture = "it has a CUDA runtime of its own"
        return [
            Stub("cutlass.base_dsl.compiler:CompileCallable.__call__", partial(_only_in_builds, builds), NEVER_RUNS),
            Stub("cuda.bindings.runtime:cudaStreamGetCaptureInfo", lambda _: _capture_info, capture),
        ]


def _only_in_builds(builds: Builds, original: Any) -> Any:
    def request(compiler: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if builds.in_a_build:
            return original(compiler, function, *args, **kwargs)
        name = getattr(function, "__name__", type(function).__name__)
        builds.leave("cute_dsl", f"{name}, which is not among the kernels that FlashInfer keeps on disk")
        return Nothing()

    return request


def _capture_info(stream: Any) -> tuple[Any, ...]:
    runtime, capturing = sys.modules["cuda.bindings.runtime"], sys.modules["torch"].cuda.is_current_stream_capturing()
    return runtime.cudaError_t(0), runtime.cudaStreamCaptureStatus(int(capturing)), 1, None, [], [], 0
