"""TensorRT-LLM's copy of DeepGEMM, inside FlashInfer. It runs nvcc for each GEMM's tile at its first launch.

vLLM gives it the FP8 GEMMs of under 32 tokens on Hopper. As with DeepGEMM, only the module knows which kernel an M
needs. So it is called with each M on the dry device, with a stand-in for nvcc that notes the command.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.core.fingerprint import digest
from dgprecompile.core.stubs import Nothing, Stub
from dgprecompile.host.library import package_folder
from dgprecompile.jits.protocol import Builds, OtherJit
from dgprecompile.jits.sources import checksum, is_whole, write

_CUBIN = "nvcc_kernel.cubin"
_HEADERS = "headers.sha256"  # a kernel's name has only its shape and tile
_COMPILER = "TRTLLM_DG_NVCC_COMPILER"
_SMALL_M = 31  # up to here it swaps the operands, and an engine may use it for nothing else

# It is called as `nvcc SOURCE -o CUBIN FLAGS...`, and the source's folder is deleted afterwards.
_STAND_IN = """
name=$(basename "$(dirname "$1")"); kept="$(dirname "$0")/asked/${name%_*_*}"
mkdir -p "$kept" && cp "$1" "$kept/kernel.cu" && echo none >"$3" && shift 3 && printf '%s\\n' "$@" >"$kept/flags"
"""


class Trtllm(OtherJit):
    name, package = "trtllm", "flashinfer"
    variable, below = "TRTLLM_DG_CACHE_DIR", "cache"
    always_writes = True

    def default(self, variables: Mapping[str, str]) -> str:
        return "~/.tensorrt_llm"

    def is_input(self, name: str) -> bool:
        return name == _HEADERS

    def why_missed(self, folder: Path) -> str | None:
        baked = (folder / _HEADERS).exists() and (folder / _HEADERS).read_text()
        return "it is for another FlashInfer" if baked and _headers() not in (None, baked) else None

    def stubs(self, builds: Builds) -> list[Stub]:
        return []  # its requests come through FlashInfer's modules


def _headers() -> str | None:
    package = package_folder("flashinfer")
    files = sorted(package.glob("data/csrc/nv_internal/tensorrt_llm/deep_gemm/*")) if package else ()
    return digest([(file.name, checksum(file)) for file in files]) if files else None


class _Gemm(NamedTuple):
    n: int
    k: int
    dtype: Any  # of its input
    weight_dtype: Any


class GemmModule(Nothing):
    """Stands in for FlashInfer's `fp8_blockscale_gemm_90` and for its runner. `load` gives the real module."""

    def __new__(cls, builds: Builds, load: Callable[[], Any]) -> "GemmModule":
        return super().__new__(cls)

    def __init__(self, builds: Builds, load: Callable[[], Any]) -> None:
        self._builds, self._load = builds, load
        self._includes: list[str] = []
        self._largest_m: dict[_Gemm, int] = {}

    def set_deepgemm_jit_include_dirs(self, folders: list[str]) -> None:
        self._includes = folders

    def run_gemm(self, x: Any, weight: Any, out: Any, x_scales: Any, scales: Any) -> None:
        if self._builds.takes(Trtllm.name):
            with self._builds.asking(Trtllm.name):
                if (gemm := _Gemm(len(weight), x.shape[1], x.dtype, weight.dtype)) not in self._largest_m:
                    self._builds.check_cache(Trtllm.name, root := Trtllm().root_here())
                    build = partial(self._build, root, gemm, x.new_empty(0), weight, scales)
                    self._builds.later(Trtllm.name, f"gemm_{gemm.n}_{gemm.k}", build)
                self._largest_m[gemm] = max(len(x), self._largest_m.get(gemm, _SMALL_M))

    def _build(self, root: Path, gemm: _Gemm, like: Any, weight: Any, scales: Any) -> list[Path]:
        # The module reads its variables once in a process, which may go on to another build.
        (scratch := Path(tempfile.gettempdir(), f"trtllm-{os.getpid()}")).mkdir(exist_ok=True)
        (script := scratch / "nvcc.sh").write_text(_STAND_IN)
        nvcc = os.environ.get(_COMPILER) or f"{os.environ['CUDA_HOME']}/bin/nvcc"
        os.putenv(_COMPILER, f"sh {script}")
        os.putenv(Trtllm.variable, str(scratch))  # before it loads, or it finds the baked kernels and asks for none
        (module := self._load()).set_deepgemm_jit_include_dirs(self._includes)
        runner, most = module.init(), self._largest_m[gemm]
        runner.configure_workspace(like.new_empty(runner.get_workspace_size(most, gemm.n, gemm.k) + 1))
        x, out = like.new_empty(most, gemm.k), like.new_empty(most, gemm.n).bfloat16()
        x_scales = out.float() if like.element_size() == 1 else None
        for m in range(1, most + 1):
            try:
                runner.run_gemm(x[:m], weight, out[:m], x_scales, scales)
            except RuntimeError as error:
                if "fp8_gemm_kernel" not in str(error):  # which the stand-in's file lacks
                    raise
        if not (kernels := sorted(scratch.glob(f"asked/*_{gemm.n}_{gemm.k}_*"))):
            raise RuntimeError("the module asked for no kernel")
        return [_compiled(nvcc, asked, root / asked.name) for asked in kernels]


def _compiled(nvcc: str, asked: Path, folder: Path) -> Path:
    if not is_whole(folder / _CUBIN):
        command = [nvcc, f"{asked}/kernel.cu", "-o", f"{asked}/{_CUBIN}", *(asked / "flags").read_text().splitlines()]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise RuntimeError(done.stdout + done.stderr)
        write(folder / _HEADERS, lambda path: path.write_text(_headers() or ""))
        write(folder / _CUBIN, partial(shutil.copyfile, asked / _CUBIN))
    return folder


class MoeModule(Nothing):
    """Stands in for FlashInfer's `fused_moe_90`, which has this JIT too."""

    def __new__(cls, builds: Builds) -> "MoeModule":
        return super().__new__(cls)

    def __init__(self, builds: Builds) -> None:
        self._builds = builds

    def init(self, x_dtype: Any, weight_dtype: Any, out_dtype: Any, block_scales: bool, *rest: Any) -> Nothing:
        if block_scales:
            self._builds.leave(Trtllm.name, "the experts' GEMMs that FlashInfer's fused_moe_90 compiles as it runs")
        return Nothing()
