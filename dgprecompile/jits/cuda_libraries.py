"""The CUDA libraries that FlashInfer builds against: the toolkit's, or else those in NVIDIA's wheels.

A toolkit is often installed without them, and torch brings them anyway. They reach the compilers through variables
alone, so a module's flags stay those that the server will compare.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from dgprecompile.core.errors import SetupError
from dgprecompile.host.library import package_folder
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.host.toolchain import Toolchain, host_compiler


class _Package(NamedTuple):
    header: str
    libraries: tuple[str, ...]  # those that some module is linked to
    apt: str
    wheel: str


_PACKAGES = (
    _Package("curand.h", (), "libcurand-dev", "curand"),
    _Package("nvrtc.h", ("libnvrtc.so",), "cuda-nvrtc-dev", "nvrtc"),
    _Package("cublas_v2.h", ("libcublas.so", "libcublasLt.so"), "libcublas-dev", "cublas"),
)
_SEARCH_PATHS = ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_RUN_PATH")


def build_variables(children: ChildProcesses, toolchain: Toolchain, variables: Mapping[str, str]) -> dict[str, str]:
    """The compilers' search paths, for a server with `variables`. Raises SetupError if a library is nowhere."""
    if not package_folder("flashinfer"):
        return {}
    toolkit, (release, wheels) = toolchain.headers().parent, _wheels(toolchain)
    roots = [toolkit, *(wheels if release == toolchain.release else ())]
    search = {name: variables[name] for name in _SEARCH_PATHS if variables.get(name)}
    links = children.folder / "cuda-libraries"
    links.mkdir(exist_ok=True)
    headers: list[Path] = []
    libraries: list[Path] = []
    lacking: dict[_Package, str] = {}
    for package in _PACKAGES:
        if not _finds_header(children, search, toolkit, package.header):
            found = [root / "include" for root in roots if (root / "include" / package.header).is_file()]
            headers += found[:1]
            if not found:
                lacking[package] = package.header
        for name in package.libraries:
            if not _finds_library(children, search, toolchain, name):
                found = [file for root in roots for file in sorted(root.glob(f"lib*/{name}*"))]
                libraries += found[:1]
                if not found:
                    lacking.setdefault(package, name)
                elif not (links / name).is_symlink():  # a wheel has only the name with the version in it
                    (links / name).symlink_to(found[0])
    # With its prebuilt modules installed, FlashInfer may have nothing to build.
    if lacking and not package_folder("flashinfer_jit_cache"):
        raise SetupError(_remedy(lacking, toolchain, release))
    folders = {
        # The wheels repeat some of the toolkit's headers, whose own must come first.
        "CPLUS_INCLUDE_PATH": [toolkit / "include", *headers] if headers else [],
        "LIBRARY_PATH": [links] if libraries else [],
        "LD_RUN_PATH": [file.parent for file in libraries],  # so that the server's loader finds them
    }
    for name, paths in folders.items():
        search[name] = os.pathsep.join(dict.fromkeys(filter(None, [search.get(name), *map(str, paths)])))
    return {name: value for name, value in search.items() if value}


def _finds_header(children: ChildProcesses, search: Mapping[str, str], toolkit: Path, name: str) -> bool:
    probe = children.folder / "probe.cpp"
    probe.write_text(f"#if !__has_include(<{name}>)\n#error\n#endif\n")
    return children.run([host_compiler(), "-E", f"-I{toolkit}/include", probe], env=search)[0] == 0


def _finds_library(children: ChildProcesses, search: Mapping[str, str], toolchain: Toolchain, name: str) -> bool:
    """Whether the linker finds a library, in its own folders or in the one of the toolkit that FlashInfer names."""
    _, path = children.run([host_compiler(), f"-print-file-name={name}"], env=search)
    return os.path.isabs(path) or Path(toolchain.home, "lib64", name).exists()


def _wheels(toolchain: Toolchain) -> tuple[tuple[int, int] | None, list[Path]]:
    """The CUDA release of NVIDIA's wheels, going by the runtime's version, and their folders. The toolkit's wins."""
    found = dict(_releases())
    release = toolchain.release if toolchain.release in found else next(iter(found), None)
    return release, found[release] if release else []


def _releases() -> Iterator[tuple[tuple[int, int], list[Path]]]:
    for header in (file for path in sys.path for file in Path(path).glob("nvidia/*/include/cuda_runtime_api.h")):
        if version := re.search(rb"#define CUDART_VERSION +(\d+)(\d\d)0\b", header.read_bytes()):
            # From CUDA 13 on the wheels share a folder. Before that, each has its own.
            root = header.parents[1].absolute()
            others = [root.parent / name for name in ("curand", "cuda_nvrtc", "cublas")]
            yield (int(version[1]), int(version[2])), others if root.name == "cuda_runtime" else [root]


def _remedy(lacking: dict[_Package, str], toolchain: Toolchain, wheels: tuple[int, int] | None) -> str:
    major, minor = toolchain.release
    apt = " ".join(f"{package.apt}-{major}-{minor}" for package in lacking)
    remedy = f"Install {'it' if len(lacking) == 1 else 'them'} with apt-get install {apt}"
    if wheels in (None, toolchain.release):
        why = "and no NVIDIA wheel here has that"
        remedy += f", or pip install 'cuda-toolkit[cudart,{','.join(p.wheel for p in lacking)}]=={major}.{minor}.*'"
    else:
        why = "and NVIDIA's wheels here are for CUDA {}.{}".format(*wheels or ())
    return (
        f"--all-jits builds FlashInfer's modules, and the CUDA {major}.{minor} toolkit of {toolchain.nvcc} lacks "
        f"{', '.join(lacking.values())}, {why}. {remedy}."
    )
