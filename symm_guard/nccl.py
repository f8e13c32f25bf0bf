"""Finds NCCL's symbols at run time, and makes a torch allocator of them."""

import ctypes
import os
import re
import subprocess
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Any

from symm_guard.errors import SymmGuardError

_NEEDED = (2, 27)  # for ncclCommWindowRegister


def loaded_library() -> str:
    """The path of the NCCL that torch loaded: memory from another copy would be unknown to its communicators."""
    import torch  # noqa: F401

    found = re.search(r"/.*/libnccl\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return found[0] if found else "libnccl.so.2"


def version_of(nccl: ctypes.CDLL) -> tuple[int, int, int]:
    code = ctypes.c_int()
    nccl.ncclGetVersion(ctypes.byref(code))
    major, rest = divmod(code.value, 10000 if code.value >= 10000 else 1000)
    return major, rest // 100, rest % 100


def open_library(path: str) -> ctypes.CDLL:
    try:
        nccl = ctypes.CDLL(path)
    except OSError as error:
        raise SymmGuardError(f"NCCL cannot be loaded ({error}); expected a CUDA build of torch, with NCCL.") from None
    version = version_of(nccl)
    if version < _NEEDED or not all(hasattr(nccl, name) for name in ("ncclMemAlloc", "ncclCommWindowRegister")):
        raise SymmGuardError(
            f"found NCCL {version[0]}.{version[1]} in {path}; symmetric memory needs {_NEEDED[0]}.{_NEEDED[1]} "
            "or later. Upgrade torch, or nvidia-nccl."
        )
    return nccl


@lru_cache
def allocator() -> Any:
    """Build a torch allocator on `ncclMemAlloc`. It is kept for good, since pools hold only a pointer to it."""
    import torch

    nccl = open_library(loaded_library())
    with tempfile.TemporaryDirectory() as folder:
        built = os.path.join(folder, "symm_allocator.so")
        command = ["cc", "-shared", "-fPIC", "-o", built, str(Path(__file__).with_name("allocator.c"))]
        try:
            subprocess.run(command, capture_output=True, check=True)
            ctypes.CDLL(built).symm_bind(nccl.ncclMemAlloc, nccl.ncclMemFree)
        except (OSError, subprocess.CalledProcessError) as error:
            raise SymmGuardError(
                f"cannot build the pool's allocator ({error}). It needs a C compiler named cc, and a TMPDIR "
                "that allows programs to run."
            ) from None
        return torch.cuda.memory.CUDAPluggableAllocator(built, "symm_alloc", "symm_free").allocator()
