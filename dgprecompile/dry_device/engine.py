"""The dry device for a whole engine: more of CUDA, NVML and NCCL, with no way out to the network or a real GPU."""

import mmap
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dgprecompile.core import elf
from dgprecompile.dry_device.library import device_variables, header_folders
from dgprecompile.host.library import package_folder
from dgprecompile.host.native import build_library
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.host.stack import Stack

_HERE = Path(__file__).parent
_NVML_NOT_SUPPORTED = 3

# Enough for a node's ranks to pass the engines' checks, even where the flags leave a second node to Ray.
_DEVICES = 32


def engine_environment(children: ChildProcesses, stack: Stack, isolated: bool = True) -> dict[str, str]:
    """Build the dry device's libraries, and return the variables that load them.

    DGPRECOMPILE_DRY_NCCL names the library that an engine should take for NCCL.
    """
    folder, headers = children.folder / "dry-engine", header_folders(stack)
    folder.mkdir()

    def build(name: str, sources: list[Path], others: Iterable[str], status: int) -> Path:
        """Build a shared library. Each of `others` that our C files lack does nothing, and returns `status`."""
        text = "".join(file.read_text() for file in _HERE.glob("*.c"))
        rest = sorted(set(others) - set(re.findall(r"\b\w+(?=[(),])", text)))
        aliases = "".join(f'int {function}(void) __attribute__((alias("rest")));\n' for function in rest)
        (folder / f"{name}.c").write_text(f"static int rest(void) {{ return {status}; }}\n{aliases}")
        flags = [*(f"-I{path}" for path in headers), "-w", f"-Wl,-soname,{name}", "-ldl"]
        return build_library(children, folder / name, [*sources, folder / f"{name}.c"], flags)

    parts = [_HERE / "engine.c", *[_HERE / "isolation.c"] * isolated]
    with ThreadPoolExecutor() as pool:
        cuda = pool.submit(build, "libcuda.so.1", parts, _cuda_names(headers), 0)
        nvml = pool.submit(build, "libnvidia-ml.so.1", [_HERE / "nvml.c"], _nvml_names(), _NVML_NOT_SUPPORTED)
    # For what the engine compiles; a toolkit from PyPI has neither. What is linked to them works on a real GPU too.
    (folder / "libcuda.so").symlink_to(cuda.result())
    for runtime in _libraries("libcudart", headers)[:1]:
        (folder / "libcudart.so").symlink_to(runtime)
    return {
        "LIBRARY_PATH": str(folder),
        **device_variables(stack.gpu),
        "LD_PRELOAD": f"{cuda.result()}:{nvml.result()}",
        "DGPRECOMPILE_DRY_ARM_HOST": str(int(stack.gpu.arm_host)),
        "DGPRECOMPILE_DRY_COUNT": str(_DEVICES),
        "DGPRECOMPILE_DRY_NCCL": str(cuda.result()),
    }


def _cuda_names(headers: list[Path]) -> set[str]:
    """The driver's functions, and those of the libraries that torch brings or the toolkit has."""
    names: set[bytes] = set()
    for header in (folder / "cuda.h" for folder in headers):
        names.update(re.findall(rb"\b(cu[A-Z]\w+)(?:\(|\s*$)", header.read_bytes(), re.M) if header.is_file() else ())
    torch = package_folder("torch")
    for name in ("libc10_cuda.so", "libtorch_cuda.so") if torch else ():
        assert torch is not None
        names.update(_symbols(torch / "lib" / name, rb"(?:cuda|cu|cublas|cublasLt|nccl)[A-Z]\w+"))
    for library, prefix in (("libcudart", b"cuda"), ("libcublas", b"cublas"), ("libnccl", b"nccl")):
        for file in _libraries(library, headers):
            names.update(_symbols(file, prefix + rb"[A-Z]\w+"))
    return {name.decode() for name in names}


def _libraries(name: str, headers: list[Path]) -> list[Path]:
    """The copies of a CUDA library in the toolkit and in torch's wheels, those beside the headers first."""
    torch = package_folder("torch")
    folders = [
        *(path.parent / lib for path in headers for lib in ("lib", "lib64")),
        *(torch.parent.glob("nvidia/*/lib") if torch else ()),
    ]
    return list(dict.fromkeys(file.resolve() for folder in folders for file in folder.glob(f"{name}.so.*")))


def _symbols(library: Path, pattern: bytes) -> list[bytes]:
    with library.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as data:
        return re.findall(rb"(?<=\0)" + pattern + rb"(?=\0)", data[elf.sections(data)[".dynstr"]])


def _nvml_names() -> set[str]:
    """The NVML functions that torch looks up. Python's bindings turn a missing one into an NVML error themselves."""
    torch = package_folder("torch")
    found = re.findall(rb"\0(nvml[A-Z]\w+)(?=\0)", (torch / "lib" / "libc10_cuda.so").read_bytes()) if torch else []
    return {name.decode() for name in found}
