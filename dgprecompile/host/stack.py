"""The DeepGEMM and nvcc of this machine, and the GPU that they are to work for."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dgprecompile.core.deep_gemm_layouts import OLD_JIT
from dgprecompile.core.fingerprint import HARMLESS_VARIABLE, Fingerprint
from dgprecompile.core.gpus import Gpu
from dgprecompile.core.variables import Changes, changed, server_variables
from dgprecompile.core.warmup import REVISION
from dgprecompile.host.library import Library
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.host.toolchain import Toolchain, find_toolchain

# The library of a GPU on which DeepGEMM does not run. With it, no key depends on the DeepGEMM that is installed.
NO_DEEP_GEMM = Library(
    "", os.devnull, "none", OLD_JIT._replace(path_in_key=False, has_nvrtc=False, least_nvcc=(0, 0)), ""
)


class Stack(NamedTuple):
    library: Library
    toolchain: Toolchain
    gpu: Gpu
    fingerprint: Fingerprint
    variables: Changes = ()  # those that the server's command gives DeepGEMM and nvcc

    def children(self, also_remove: Sequence[Path] = ()) -> ChildProcesses:
        """Child processes in which DeepGEMM and nvcc see what they will see in the server."""
        children = ChildProcesses(also_remove)
        # PATH has chosen the toolkit already, and our own leads to the host compiler.
        children.environment = changed(children.environment, (pair for pair in self.variables if pair[0] != "PATH"))
        return children


def stack_with(library: Library, gpu: Gpu, changes: Changes = ()) -> Stack:
    toolchain = find_toolchain(server_variables(changes))
    toolchain.require(gpu, library.jit)
    return Stack(library, toolchain, gpu, fingerprint_of(library, toolchain, gpu, changes), changes)


def fingerprint_of(library: Library, toolchain: Toolchain, gpu: Gpu, changes: Changes = ()) -> Fingerprint:
    jit = library.jit
    variables = {
        name: value
        for name, value in sorted(server_variables(changes).items())
        if name.startswith(("DG_", "DJ_")) and not HARMLESS_VARIABLE.fullmatch(name)
        if library != NO_DEEP_GEMM and library.reads(name)
    }
    return Fingerprint(
        deep_gemm=library.version,
        deep_gemm_digest=library.digest,
        jit=jit.name,
        install_path=library.folder if jit.path_in_key else "",
        nvcc=toolchain.version_text if jit.whole_version_in_key else "release {}.{}".format(*toolchain.release),
        architecture=gpu.spec.partition(":")[0],
        num_sms=gpu.num_sms,
        variables=variables,
        revision=REVISION,
    )
