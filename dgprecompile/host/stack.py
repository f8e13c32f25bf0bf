"""The DeepGEMM and nvcc of this machine, and the GPU that they are to work for."""

import os
from typing import NamedTuple

from dgprecompile.core.fingerprint import HARMLESS_VARIABLE, Fingerprint
from dgprecompile.core.gpus import Gpu
from dgprecompile.core.warmup import REVISION
from dgprecompile.host.library import Library
from dgprecompile.host.toolchain import Toolchain, find_toolchain


class Stack(NamedTuple):
    library: Library
    toolchain: Toolchain
    gpu: Gpu
    fingerprint: Fingerprint


def stack_with(library: Library, gpu: Gpu) -> Stack:
    toolchain = find_toolchain()
    toolchain.require(gpu, library.jit)
    return Stack(library, toolchain, gpu, fingerprint_of(library, toolchain, gpu))


def fingerprint_of(library: Library, toolchain: Toolchain, gpu: Gpu) -> Fingerprint:
    jit = library.jit
    variables = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(("DG_", "DJ_")) and not HARMLESS_VARIABLE.fullmatch(name) and library.reads(name)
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
