"""FlashInfer's modules: CUDA that it builds with ninja, and the CuTe DSL kernels that it keeps on disk."""

import inspect
import os
import re
import sys
import traceback
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from dgprecompile.core.imports import AfterImport
from dgprecompile.core.stubs import Nothing, Stub
from dgprecompile.host.library import package_folder
from dgprecompile.jits import flashinfer_all_reduce, flashinfer_cubins, trtllm
from dgprecompile.jits.protocol import NEVER_RUNS, Builds, OtherJit

# In the folder of a CuTe DSL module, whose key holds the paths of FlashInfer's own files.
_INSTALLED_AT = "installed-at.txt"

# What one compiler takes. The modules with these names are made of CUTLASS templates, and one file took 6.8 GiB.
_LARGE = re.compile(r"moe|gemm|cutlass|fmha|_sm\d")
_LARGE_BYTES, _USUAL_BYTES = 8 << 30, 3 << 29
_LAUNCHER = "FLASHINFER_NVCC_LAUNCHER"


class FlashInfer(OtherJit):
    name = package = "flashinfer"
    variable = "FLASHINFER_WORKSPACE_BASE"
    below = writes_below = ".cache/flashinfer"
    always_writes = True

    def default(self, variables: Mapping[str, str]) -> str:
        return "~"

    def is_sealed(self, name: str) -> bool:
        return name.endswith((".so", ".o", ".json", "build.ninja", _INSTALLED_AT)) and not name.endswith(".cuda.o")

    def is_input(self, name: str) -> bool:
        return name in ("meta.json", _INSTALLED_AT)

    def why_missed(self, folder: Path) -> str | None:
        from dgprecompile.jits.flashinfer_modules import why_stale

        if self.needs_plugin(folder):
            return why_stale(folder)
        there = (folder / _INSTALLED_AT).exists() and Path((folder / _INSTALLED_AT).read_text())
        return (
            f"it is for a FlashInfer in {there}" if there and package_folder(self.name) not in (None, there) else None
        )

    def needs_plugin(self, folder: Path) -> bool:
        return any(folder.glob("*.so"))

    def patch_server(self) -> None:
        from dgprecompile.jits.flashinfer_modules import load_baked

        AfterImport(["flashinfer.jit.core"], load_baked)

    def follow(self, setting: str) -> None:
        if paths := sys.modules.get("flashinfer.jit.env"):
            old = paths.FLASHINFER_CACHE_DIR
            for name, path in list(vars(paths).items()):
                if isinstance(path, Path) and path.is_relative_to(old):
                    setattr(paths, name, Path(setting, self.below, path.relative_to(old)))
            paths.FLASHINFER_WORKSPACE_DIR.mkdir(parents=True, exist_ok=True)

    def stubs(self, builds: Builds) -> list[Stub]:
        requests = _Requests(builds)
        unpack = "flashinfer.fused_moe.shared.inputs:unpack_trtllm_moe_output"
        return [
            *flashinfer_all_reduce.stubs(builds),
            Stub(unpack, _unsummed, "the module would make these tensors", optional=True),
            Stub("flashinfer.jit.core:JitSpec.build_and_load", requests.module, NEVER_RUNS),
            *flashinfer_cubins.stubs(builds),
            Stub(
                "flashinfer.autotuner:AutoTuner.choose_one", requests.fallback, "it would time kernels that never run"
            ),
        ]


class _Requests:
    def __init__(self, builds: Builds) -> None:
        self._builds = builds
        self._asked: set[str] = set()

    def module(self, build_and_load: Any) -> Any:
        def request(spec: Any) -> Nothing:
            if self._builds.takes("flashinfer"):
                with self._builds.asking("flashinfer"):
                    self._builds.check_cache("flashinfer", sys.modules["flashinfer.jit.env"].FLASHINFER_CACHE_DIR)
                    if spec.name not in self._asked and not getattr(spec, "is_aot", False):
                        self._asked.add(spec.name)
                        self._start(build_and_load, spec)
                    # These two bring a compiler of their own.
                    if spec.name == "fp8_blockscale_gemm_90":
                        return trtllm.GemmModule(self._builds, partial(_load, build_and_load, spec))
                    if spec.name == "fused_moe_90":
                        return trtllm.MoeModule(self._builds)
            return Nothing()

        return request

    def _start(self, build_and_load: Any, spec: Any) -> None:
        from dgprecompile.host.resources import default_jobs

        cores = max(1, len(getattr(spec, "sources", ())) - 1)  # one is the binding, which is quick
        is_large, spread = _LARGE.search(spec.name), 2 * cores + 1
        # Where cores are plenty, each source gets two compilers.
        overlap = spread if hasattr(spec, "ninja_path") and not is_large and spread <= default_jobs() // 2 else 0
        build, memory = partial(_build, build_and_load, spec, overlap), _LARGE_BYTES if is_large else _USUAL_BYTES
        self._builds.now("flashinfer", spec.name, build, overlap or cores, memory)

    def fallback(self, choose_one: Any) -> Any:
        signature = inspect.signature(choose_one)

        # It compiles nothing, and its arguments hold each layer's own state.
        def choose(*_args: Any, **_kwargs: Any) -> tuple[Any, int]:
            given = signature.bind(*_args, **_kwargs).arguments
            what = f"timing the tactics of {given['custom_op']}, and any kernel that only they need"
            self._builds.leave("flashinfer", what)
            return given["runners"][0], -1

        return choose


def _unsummed(unpack: Any) -> Any:
    """Fake the experts' results before they are summed, which an engine may ask for and the module would allocate."""

    def unpacked(made: Any, output: Any, do_finalize: bool, *rest: Any) -> Any:
        if do_finalize:
            return unpack(made, output, do_finalize, *rest)
        callers = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe()))
        call = next(values for values in callers if {"top_k", "hidden_size"} <= values.keys())
        pairs, torch = len(output) * call["top_k"], sys.modules["torch"]
        weights = output.new_empty(len(output), call["top_k"])
        return [output.new_empty(pairs, call["hidden_size"]), weights, output.new_empty(pairs, dtype=torch.int32)]

    return unpacked


def _load(build_and_load: Any, spec: Any) -> Any:
    """The real module. If another build is making it, FlashInfer's own lock waits for that."""
    from dgprecompile.jits import flashinfer_modules

    folder = not spec.is_aot and flashinfer_modules.find(spec)
    return spec.load(folder / f"{spec.name}.so") if folder else build_and_load(spec)


def _build(build_and_load: Any, spec: Any, overlap: int) -> list[Path]:
    """Build a module. If it has been given `overlap` compilers, its host code and device code compile side by side."""
    from unittest.mock import patch

    from dgprecompile.jits import flashinfer_modules, overlapped_nvcc

    if hasattr(spec, "ninja_path"):
        if folder := flashinfer_modules.find(spec):
            return [folder]
        has_room = 0 < overlap <= int(os.environ["MAX_JOBS"]) and not os.environ.get(_LAUNCHER)
        with patch.dict(os.environ, {_LAUNCHER: overlapped_nvcc.launcher()} if has_room else {}):
            build_and_load(spec)
        return [flashinfer_modules.keep(spec)]
    build_and_load(spec)  # CuTe DSL
    if not spec.object_path.exists():
        raise RuntimeError("FlashInfer compiled it, but did not keep it")
    if not (note := spec.module_dir / _INSTALLED_AT).exists():
        note.write_text(str(package_folder("flashinfer")))
    return [spec.module_dir]
