"""A guess at the headers and flags of the FP8 GEMMs, so that they are parsed while torch is imported.

It is only a guess: a kernel joins that parse if DeepGEMM's real command is the same to the letter, and
otherwise gets one of its own.
"""

from dgprecompile.compiler.batch import BatchKey
from dgprecompile.core.deep_gemm_layouts import NEW_JIT, OLD_JIT
from dgprecompile.host.stack import Stack

_QUIET = "--diag-suppress=39,161,174,177,186,940"
_PTXAS = "--ptxas-options=--register-usage-level=10"
_LANGUAGE = "--expt-relaxed-constexpr --expt-extended-lambda"
_HOST = "--compiler-options="
_HOST_QUIET = "-Wno-deprecated-declarations,-Wno-abi"

_COMMANDS = {
    OLD_JIT: f"kernel.cu -cubin -o kernel.cubin -std=c++20 {_QUIET} {_PTXAS} -I{{include}} --gpu-architecture={{sm}} "
    f"{_HOST}-fPIC,-O3,-fconcepts,{_HOST_QUIET} -O3 {_LANGUAGE}",
    NEW_JIT: f"kernel.cu --cubin --output-file kernel.cubin --gpu-architecture={{sm}} -O3 {_HOST}-O3 {_PTXAS} "
    f"-std=c++20 {_HOST}-fPIC {_HOST}-fconcepts {_LANGUAGE} {_QUIET} {_HOST}{_HOST_QUIET} "
    "--include-path {include}",
}


def likely_batches(stack: Stack) -> list[BatchKey]:
    """The likely batch keys of the GEMM, and of the kernels that lay out its scales."""
    sm, gemm = stack.gpu.architecture.nvcc_target, stack.gpu.architecture.gemm_header
    if stack.library.module != "deep_gemm" and stack.gpu.minor in (1, 3):  # vLLM's copy names these two exactly
        sm = f"sm_{stack.gpu.major}{stack.gpu.minor}f"
    words = _COMMANDS[stack.library.jit].split()
    arguments = tuple(word.format(sm=sm, include=f"{stack.library.folder}/include") for word in words)
    return [BatchKey(arguments, f"#include <deep_gemm/impls/{name}.cuh>\n".encode()) for name in (gemm, "smxx_layout")]
