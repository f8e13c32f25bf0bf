"""A guess at the headers and flags of the FP8 products, so that they are parsed while torch is imported.

It is only a guess: a kernel joins that parse if DeepGEMM's real command is the same to the letter, and
otherwise gets one of its own.
"""

from __future__ import annotations

from dgprecompile.build.batch import BatchKey
from dgprecompile.environment.fingerprint import Setup

_QUIET = "--diag-suppress=39,161,174,177,186,940"
_PTXAS = "--ptxas-options=--register-usage-level=10"
_LANGUAGE = "--expt-relaxed-constexpr --expt-extended-lambda"
_HOST = "--compiler-options="
_HOST_QUIET = "-Wno-deprecated-declarations,-Wno-abi"

_COMMANDS = {
    "old": f"kernel.cu -cubin -o kernel.cubin -std=c++20 {_QUIET} {_PTXAS} -I{{include}} --gpu-architecture={{sm}} "
    f"{_HOST}-fPIC,-O3,-fconcepts,{_HOST_QUIET} -O3 {_LANGUAGE}",
    "new": f"kernel.cu --cubin --output-file kernel.cubin --gpu-architecture={{sm}} -O3 {_HOST}-O3 {_PTXAS} -std=c++20 "
    f"{_HOST}-fPIC {_HOST}-fconcepts {_LANGUAGE} {_QUIET} {_HOST}{_HOST_QUIET} --include-path {{include}}",
}
_PRODUCTS = {9: ("sm_90a", "sm90_fp8_gemm_1d2d"), 10: ("sm_100f", "sm100_fp8_fp4_gemm_1d1d")}


def likely_batch(setup: Setup) -> BatchKey:
    sm, header = _PRODUCTS[setup.gpu.major]
    words = _COMMANDS[setup.library.jit].split()
    arguments = tuple(word.format(sm=sm, include=f"{setup.library.folder}/include") for word in words)
    return BatchKey(arguments, f"#include <deep_gemm/impls/{header}.cuh>\n".encode())
