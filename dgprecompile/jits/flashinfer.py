"""FlashInfer's modules: CUDA that it builds with ninja, and the CuTe DSL kernels that it keeps on disk."""

import os
import shutil
import subprocess
import sys
import traceback
from collections.abc import Mapping
from functools import partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from dgprecompile.core.imports import AfterImport
from dgprecompile.core.stubs import Nothing, Stub
from dgprecompile.host.library import package_folder
from dgprecompile.jits import ninja_state
from dgprecompile.jits.protocol import NEVER_RUNS, OtherJit, Unit, Workshop

_PATHS = "flashinfer.jit.env"

# This module brings a compiler of its own, which only a launch on a GPU starts.
_COMPILES_AS_IT_RUNS = "fp8_blockscale_gemm_90"


class FlashInfer(OtherJit):
    name = package = "flashinfer"

    def folder(self, variables: Mapping[str, str]) -> str:
        return f"{variables.get('FLASHINFER_WORKSPACE_BASE') or '~'}/.cache/flashinfer"

    def stubs(self, workshop: Workshop) -> list[Stub]:
        requests = _Requests(workshop)
        AfterImport([_PATHS], requests.use_real_folders)
        recent = (package_folder("flashinfer") or Path()).joinpath("fused_moe", "shared", "inputs.py").exists()
        unpack = "shared.inputs:unpack_trtllm_moe_output"
        return [
            *[Stub(f"flashinfer.fused_moe.{unpack}", _unsummed, "the module would make these tensors")] * recent,
            Stub("flashinfer.jit.core:JitSpec.build_and_load", requests.module, NEVER_RUNS),
            Stub("flashinfer.jit:JitSpec", requests.no_downloads, "some modules download parts just to be described"),
            Stub(
                "flashinfer.autotuner:AutoTuner.choose_one", requests.fallback, "it would time kernels that never run"
            ),
        ]

    def would_rebuild(self, unit: Path) -> bool:
        """ninja goes by the times of files, and by the paths in each command."""
        if not (unit / "build.ninja").exists():
            return False
        ninja = shutil.which("ninja") or shutil.which("ninja", path=os.path.dirname(sys.executable))
        moved = os.fsencode(unit.resolve()) not in (unit / "build.ninja").read_bytes()
        if moved or ninja is None:
            return moved
        done = subprocess.run([ninja, "-n", "-C", unit], capture_output=True, stdin=subprocess.DEVNULL, check=False)
        return b"no work to do" not in done.stdout

    def on_import(self, files: dict[str, bytes], baked_in: str, folder: str, stamp: int) -> dict[str, bytes]:
        return {name: ninja_state.restamped(os.path.basename(name), data, stamp) for name, data in files.items()}


class _Requests:
    def __init__(self, workshop: Workshop) -> None:
        self._workshop = workshop
        self._asked: set[str] = set()

    def use_real_folders(self, paths: Any) -> None:
        """A build holds its own paths, so it cannot be moved. FlashInfer's log and tuning results stay private."""
        if self._workshop.takes("flashinfer"):
            with self._workshop.asking("flashinfer"):
                private = paths.FLASHINFER_CACHE_DIR
                real = self._workshop.real_folder("flashinfer", private)
                for name in ("FLASHINFER_JIT_DIR", "FLASHINFER_GEN_SRC_DIR"):
                    setattr(paths, name, real / getattr(paths, name).relative_to(private))

    def module(self, build_and_load: Any) -> Any:
        def request(spec: Any) -> Nothing:
            if self._workshop.takes("flashinfer"):
                with self._workshop.asking("flashinfer"):
                    if spec.name not in self._asked and not getattr(spec, "is_aot", False):
                        self._asked.add(spec.name)
                        cores = max(1, len(getattr(spec, "sources", ())) - 1)  # one is the binding, which is quick
                        self._workshop.now("flashinfer", spec.name, partial(_build, build_and_load, spec), cores)
                    if spec.name == _COMPILES_AS_IT_RUNS:
                        self._workshop.leave("flashinfer", f"the kernels that {spec.name} compiles as it runs")
            return Nothing()

        return request

    def no_downloads(self, jit_spec: Any) -> Any:
        """By now its `jit` package has its generators, and nothing outside it has taken copies of them."""
        for name, module in list(sys.modules.items()):
            for key in list(vars(module)) if name.startswith("flashinfer.jit") and type(module) is ModuleType else ():
                if key == "setup_cubin_loader":
                    setattr(module, key, Nothing())
                elif key.startswith("gen_trtllm"):
                    setattr(module, key, partial(self._not_described, key))
                elif key.startswith("gen_") and key.endswith("_module") and callable(getattr(module, key)):
                    setattr(module, key, self._unless_it_downloads(key, getattr(module, key)))
        return jit_spec

    def _unless_it_downloads(self, name: str, generator: Any) -> Any:
        @wraps(generator)
        def describe(*args: Any, **kwargs: Any) -> Any:
            try:
                return generator(*args, **kwargs)
            except RuntimeError as error:
                if "FLASHINFER_NO_DOWNLOAD" not in str(error):
                    raise
                return self._not_described(name)

        return describe

    def _not_described(self, generator: str, *args: Any, **kwargs: Any) -> Nothing:
        self._workshop.leave("flashinfer", f"{generator.removeprefix('gen_')}, which may download its parts")
        return Nothing()

    def fallback(self, choose_one: Any) -> Any:
        def choose(tuner: Any, custom_op: str, runners: Any, *args: Any, **kwargs: Any) -> tuple[Any, int]:
            self._workshop.leave("flashinfer", f"timing the tactics of {custom_op}, and any kernel that only they need")
            return runners[0], -1

        return choose


def _unsummed(unpack: Any) -> Any:
    """An engine may ask for the experts' results before they are summed, in tensors that the module allocates."""

    def unpacked(made: Any, output: Any, do_finalize: bool, *rest: Any) -> Any:
        if do_finalize:
            return unpack(made, output, do_finalize, *rest)
        callers = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe()))
        call = next(values for values in callers if {"top_k", "hidden_size"} <= values.keys())
        pairs, torch = len(output) * call["top_k"], sys.modules["torch"]
        weights = output.new_empty(len(output), call["top_k"])
        return [output.new_empty(pairs, call["hidden_size"]), weights, output.new_empty(pairs, dtype=torch.int32)]

    return unpacked


def _build(build_and_load: Any, spec: Any) -> list[Unit]:
    build_and_load(spec)
    if hasattr(spec, "module_dir"):  # CuTe DSL
        if not spec.object_path.exists():
            raise RuntimeError("FlashInfer compiled it, but did not keep it")
        return [Unit(str(spec.module_dir))]
    generated = sys.modules[_PATHS].FLASHINFER_GEN_SRC_DIR
    used = ninja_state.paths((spec.build_dir / ".ninja_deps").read_bytes())
    inputs = [generated / path.relative_to(generated.resolve()) for path in used if generated.resolve() in path.parents]
    return [Unit(str(spec.build_dir), tuple(map(str, inputs)))]
