"""Compiles one kernel with DeepGEMM's own command, unchanged, and explains a failure."""

import re
import shutil
import tempfile
from pathlib import Path

from dgprecompile.core.errors import BakeError, DgprecompileError, SetupError
from dgprecompile.core.kernels import Kernel
from dgprecompile.host.processes import ChildProcesses

_CHECK = re.compile(r"D[GJ]_JIT_(PTXAS_CHECK|CHECK_NO_)")

# What nvcc says when the fault is the machine's, and the remedy.
_REMEDIES = {
    r"Unsupported gpu architecture|not defined for option 'gpu-architecture'": "Install nvcc 12.9 or later.",
    r"unsupported (GNU|clang) version|c\+\+20.* not supported|unrecognized command.line option": (
        "Install a g++ that this nvcc supports (10 or later), or name one in NVCC_CCBIN."
    ),
    r"Failed to preprocess host compiler|cc1plus.*(No such file|not found)": "Install g++ (apt-get install g++).",
    r"(cicc|ptxas): (command )?not found|fatal error: .*No such file|Unsupported \.version": (
        "The CUDA toolkit is incomplete or mixed: it needs nvcc, nvvm, crt, cccl and the runtime's headers, "
        "of one release."
    ),
    r"No space left|Disk quota": "Free some room in the temporary folder, or set TMPDIR.",
}


def compile_singly(children: ChildProcesses, nvcc: str, kernel: Kernel) -> bytes:
    folder = Path(tempfile.mkdtemp(prefix="single-", dir=children.folder))
    (folder / "kernel.cu").write_bytes(kernel.source)
    status, said = children.run([nvcc, *kernel.arguments], cwd=folder)
    if status != 0 or not (folder / "kernel.cubin").is_file():
        raise _failure(kernel, status, said)
    # DeepGEMM asks for these warnings only in order to fail on them.
    asked = any("--warn-on-" in argument for argument in kernel.arguments)
    checked = any(_CHECK.match(name) and value != "0" for name, value in children.environment.items())
    if asked and checked and re.search(r"(?i)local memory used|spilled to local memory", said):
        raise BakeError(f"{kernel.entry} uses local memory, which DeepGEMM's check variables forbid:\n{said}")
    cubin = (folder / "kernel.cubin").read_bytes()
    shutil.rmtree(folder)
    return cubin


def _failure(kernel: Kernel, status: int, said: str) -> DgprecompileError:
    lines = [line[:300] for line in said.strip().splitlines()]
    excerpt = "\n".join(([line for line in lines if "error" in line or "fatal" in line] or lines)[:8])
    for pattern, remedy in _REMEDIES.items():
        if re.search(pattern, said):
            return SetupError(f"nvcc cannot compile {kernel.entry} on this machine. {remedy} It said:\n{excerpt}")
    return BakeError(
        f"nvcc failed on {kernel.entry} (status {status}). Finished kernels are kept. Run `dgprecompile doctor`; "
        f"if memory ran out, lower --jobs. It said:\n{excerpt}"
    )
