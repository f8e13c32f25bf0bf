"""Finds nvcc as DeepGEMM does, and the host compiler that nvcc needs."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from dgprecompile.core.deep_gemm_layouts import Layout
from dgprecompile.core.errors import SetupError
from dgprecompile.core.gpus import Gpu
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.host.stand_ins import MONITOR_NAME, MONITORED_NVCC, REFUSED

_GET_NVCC = (
    "Set CUDA_HOME to a CUDA toolkit of 12.9 or later, or take nvcc from PyPI with pip install '.[nvcc]'. "
    "The server needs the same nvcc, even with a full cache."
)


@dataclass(frozen=True)
class Toolchain:
    home: str
    nvcc: str
    version_text: str  # all that `nvcc --version` prints
    release: tuple[int, int]
    needs_cuda_home: bool = False  # it is from PyPI, where neither DeepGEMM nor an engine looks

    @property
    def monitored(self) -> bool:
        """Whether this is the stand-in with which `dgprecompile run --on-miss error` refuses compiles."""
        return os.path.basename(self.nvcc) == MONITOR_NAME

    def require(self, gpu: Gpu, jit: Layout) -> None:
        needed = max(jit.least_nvcc, gpu.architecture.least_nvcc)
        if self.release < needed:
            raise SetupError(
                f"{self.nvcc} is release {self.release[0]}.{self.release[1]}, too old for {gpu.name} with this "
                f"DeepGEMM; expected {needed[0]}.{needed[1]} or later. {_GET_NVCC}"
            )

    def headers(self) -> Path:
        """The toolkit's include folder. An nvcc on PATH is often a link or a script, away from it."""
        for folder in self._header_guesses():
            if (folder / "driver_types.h").is_file():
                return folder
        raise SetupError(
            f"found no CUDA headers beside {self.nvcc}; expected include/driver_types.h. "
            "Install the toolkit's runtime headers (cuda-cudart-dev, or nvidia-cuda-runtime from PyPI)."
        )

    def _header_guesses(self) -> Iterator[Path]:
        yield from (root / "include" for root in (Path(self.nvcc).resolve().parent.parent, Path(self.home)))
        with ChildProcesses() as children:  # even this makes temporary files
            _, plan = children.run([self.nvcc, "--dryrun", "-E", "-x", "cu", os.devnull])
        yield from (Path(folder).resolve() for folder in (*re.findall(r'"-I([^"]+)"', plan), "/usr/local/cuda/include"))


def find_toolchain(variables: Mapping[str, str] = os.environ) -> Toolchain:
    home, from_pypi = variables.get("CUDA_HOME") or variables.get("CUDA_PATH"), None
    if not home:
        on_path = shutil.which("nvcc", path=variables.get("PATH", os.defpath))
        home = str(Path(on_path).parent.parent) if on_path else "/usr/local/cuda"
        from_pypi = None if os.path.isdir(home) else _toolkit_from_pypi()
        home = from_pypi or home
    chosen = variables.get("DG_JIT_NVCC_COMPILER") or variables.get("DJ_JIT_NVCC_COMPILER")
    if os.path.basename(chosen or "") == MONITOR_NAME and not variables.get(REFUSED):
        chosen = variables.get(MONITORED_NVCC)  # a bake reports its own compiles
    nvcc = os.path.abspath(chosen or os.path.join(home, "bin", "nvcc"))
    if not (os.path.isfile(nvcc) and os.access(nvcc, os.X_OK)):
        raise SetupError(f"found no nvcc at {nvcc}, where DeepGEMM looks for it. {_GET_NVCC}")
    if not os.path.isdir(home):
        raise SetupError(f"the CUDA folder {home} does not exist, and DeepGEMM needs it. {_GET_NVCC}")
    text = _version_text(nvcc, os.stat(nvcc).st_mtime_ns)
    release = re.search(r"release (\d+)\.(\d+)", text)
    if release is None:
        raise SetupError(f"`{nvcc} --version` printed {text.strip()[:200]!r}; expected a CUDA release. {_GET_NVCC}")
    return Toolchain(os.path.abspath(home), nvcc, text, (int(release[1]), int(release[2])), bool(from_pypi))


def _toolkit_from_pypi() -> str | None:
    folders = (Path(path, "nvidia", "cu13") for path in sys.path)
    return next((str(folder) for folder in folders if (folder / "bin" / "nvcc").is_file()), None)


@lru_cache
def _version_text(nvcc: str, modified: int) -> str:
    try:
        done = subprocess.run(
            [nvcc, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"{nvcc} does not run ({error}). {_GET_NVCC}") from None
    return (done.stdout + done.stderr).decode(errors="replace")


def host_compiler() -> str:
    """The compiler that nvcc preprocesses with. It also builds our small C libraries."""
    wanted = os.environ.get("NVCC_CCBIN") or "gcc"
    found = shutil.which(os.path.join(wanted, "gcc") if os.path.isdir(wanted) else wanted)
    if found is None:
        raise SetupError(
            f"found no host compiler {wanted!r}; nvcc needs gcc and g++ 10 or later. "
            "Install them (apt-get install g++), or name one in NVCC_CCBIN."
        )
    return found
