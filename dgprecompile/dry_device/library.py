"""Builds the dry device, and gives the environment that puts a child process on it."""

import mmap
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dgprecompile.core import elf
from dgprecompile.core.gpus import Gpu
from dgprecompile.dry_device.hardware import hardware_variables
from dgprecompile.host.library import Library, package_folder
from dgprecompile.host.native import build_library
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.host.stack import Stack

_SOURCE = Path(__file__).with_name("dry_device.c")
_CUDA_FUNCTION = re.compile(rb"(?<=\0)(?:cuda|cu|cublasLt)[A-Z][A-Za-z0-9]{2,}(?:_v\d)?(?=\0)")

# For discovery and rehearsals. Without it, DeepGEMM 2.9 gives up on a busy disk after 10 seconds.
NO_DISK_TIMEOUT = {"DJ_DISABLE_CACHE_FALLBACK": "1"}


def dry_environment(children: ChildProcesses, stack: Stack) -> dict[str, str]:
    """Build the dry device, and return the variables that load it. They must never reach a server, nor nvcc."""
    library = children.folder / "dry" / "libcuda.so.1"
    if not library.exists():
        refusals = children.folder / "refusals.c"
        refusals.write_text(_refusals(stack))
        headers = [f"-I{folder}" for folder in header_folders(stack)]
        build_library(children, library, [_SOURCE, refusals], [*headers, "-w", "-Wl,-soname,libcuda.so.1", "-ldl"])
    return {"LD_PRELOAD": str(library), "CUDA_VISIBLE_DEVICES": "0", **device_variables(stack.gpu)}


def device_variables(gpu: Gpu) -> dict[str, str]:
    return {
        "PYTORCH_NVML_BASED_CUDA_CHECK": "0",
        # Other allocators need a real driver.
        "PYTORCH_ALLOC_CONF": "",
        "PYTORCH_CUDA_ALLOC_CONF": "",
        "DGPRECOMPILE_DRY_NAME": gpu.cuda_name or f"NVIDIA {gpu.name}",
        "DGPRECOMPILE_DRY_MAJOR": str(gpu.major),
        "DGPRECOMPILE_DRY_MINOR": str(gpu.minor),
        "DGPRECOMPILE_DRY_SMS": str(gpu.num_sms),
        "DGPRECOMPILE_DRY_GIB": str(gpu.memory_gib),
        "DGPRECOMPILE_DRY_SHARED_KIB": str(gpu.architecture.shared_kib),
        "DGPRECOMPILE_DRY_THREADS": str(gpu.architecture.threads_per_sm),
        **hardware_variables(gpu),
    }


def header_folders(stack: Stack) -> list[Path]:
    """CUDA's include folders, torch's first: its major version, and so its cudaDeviceProp, may not be nvcc's."""
    torch = package_folder("torch")
    if torch is None:
        return [stack.toolchain.headers()]
    major = re.search(r"^cuda\b.*['\"](\d+)\.", (torch / "version.py").read_text(), re.MULTILINE)
    name = "cuda_runtime" if major is None or int(major[1]) < 13 else f"cu{major[1]}"
    return [torch.parent / "nvidia" / name / "include", stack.toolchain.headers()]


def lacking_functions(library: Library) -> set[str]:
    """The CUDA functions that this DeepGEMM can call, and that the dry device does not provide."""
    # It is linked to the runtime's functions, and looks up the driver's by name.
    return _lacking(Path(library.folder).glob("*.so"), ".dynstr", ".rodata")


def _lacking(files: Iterable[Path], *sections: str) -> set[str]:
    names: set[bytes] = set()
    for file in files:
        with (
            suppress(OSError, KeyError, ValueError),
            file.open("rb") as stream,
            mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as data,
        ):
            for section in sections:
                names.update(_CUDA_FUNCTION.findall(data[elf.sections(data)[section]]))
    code = re.sub(r"/\*.*?\*/", "", _SOURCE.read_text(), flags=re.DOTALL)
    return {name.decode() for name in names} - set(re.findall(r"\w+", code))


def _refusals(stack: Stack) -> str:
    """C source in which each CUDA function that the dry device lacks fails by name, so that none can crash."""
    torch = package_folder("torch")
    of_torch = [torch / "lib" / name for name in ("libc10_cuda.so", "libtorch_cuda.so")] if torch else []
    missing = sorted(lacking_functions(stack.library) | _lacking(of_torch, ".dynstr"))
    bodies = (f'int {name}(void) {{ return dry_refuse("{name}"); }}\n' for name in missing)
    return "int dry_refuse(const char *);\n" + "".join(bodies)
