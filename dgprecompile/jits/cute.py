"""CuTe DSL. Its `compile` keeps nothing on disk, so only the kernels that FlashInfer keeps for it are baked."""

import os
import sys
from functools import partial, partialmethod
from pathlib import Path
from typing import Any

from dgprecompile.core.stubs import Nothing, Stub
from dgprecompile.jits.protocol import NEVER_RUNS, Builds, OtherJit

_HARDWARE = "cutlass.utils.hardware_info:HardwareInfo"


class Cute(OtherJit):
    name, package = "cute_dsl", "cutlass"
    is_baked = False

    def stubs(self, builds: Builds) -> list[Stub]:
        capture = "it has a CUDA runtime of its own"
        return [
            Stub("cutlass.base_dsl.compiler:CompileCallable.__call__", partial(_only_in_builds, builds), NEVER_RUNS),
            Stub("cutlass.cute.runtime:load_module", _unless_empty, "a kernel that was not compiled has an empty file"),
            Stub(f"{_HARDWARE}.get_max_active_clusters", lambda _: partialmethod(_clusters, builds), "it asks the GPU"),
            Stub("cuda.bindings.runtime:cudaStreamGetCaptureInfo", lambda _: _capture_info, capture),
        ]


def _only_in_builds(builds: Builds, original: Any) -> Any:
    def request(compiler: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if builds.in_a_build:
            return original(compiler, function, *args, **kwargs)
        name = getattr(function, "__name__", type(function).__name__)
        builds.leave("cute_dsl", f"{name}, which is not among the kernels that FlashInfer keeps on disk")
        return _Uncompiled()

    return request


class _Uncompiled(Nothing):
    """A kernel that a library may put into a cache of its own, which is in the rehearsal's folder and is not kept."""

    def export_to_c(self, object_file_path: str, *args: Any, **kwargs: Any) -> None:
        # Without TVM-FFI, it is given a folder and a name.
        (path / f"{args[0]}.o" if (path := Path(object_file_path)).is_dir() else path).touch()

    def dump_to_object(self, *args: Any, **kwargs: Any) -> bytes:
        return b""


def _unless_empty(load_module: Any) -> Any:
    return lambda path, **options: load_module(path, **options) if os.path.getsize(path) else Nothing()


def _clusters(hardware: Any, builds: Builds, cluster_size: int, stream: Any = None) -> int:
    """How many clusters fit on the GPU at once. SMs come in pairs, but how the pairs are grouped varies by chip."""
    if cluster_size > 2:
        builds.leave("cute_dsl", f"the kernels that are built for the GPU's occupancy in clusters of {cluster_size}")
    return int(sys.modules["torch"].cuda.get_device_properties().multi_processor_count // cluster_size)


def _capture_info(stream: Any) -> tuple[Any, ...]:
    runtime, capturing = sys.modules["cuda.bindings.runtime"], sys.modules["torch"].cuda.is_current_stream_capturing()
    return runtime.cudaError_t(0), runtime.cudaStreamCaptureStatus(int(capturing)), 1, None, [], [], 0
