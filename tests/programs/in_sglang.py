"""Real SGLang on the dry device. Usage: in_sglang SCENARIO MAX_M SERVER_FLAG..."""

import argparse
import ctypes
import json
import logging
import os
import sys

import torch

SWEEPS = "sglang.srt.layers.deep_gemm_wrapper.compile_utils"
DENSE = [
    (2112, 7168),
    (24576, 1536),
    (32768, 512),
    (7168, 16384),
    (4608, 7168),
    (7168, 2304),
    (4096, 7168),
    (7168, 2048),
]
EXPERTS = [(4096, 7168, 32), (7168, 2048, 32)]


def launches():
    take = ctypes.CDLL("libcuda.so.1").dry_take_launches
    take.restype = ctypes.c_char_p
    return [os.path.basename(os.path.dirname(line)) for line in take().decode().splitlines()]


def configure(flags):
    from sglang.srt.layers import deep_gemm_wrapper
    from sglang.srt.runtime_context import publish
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    publish(ServerArgs.from_cli_args(parser.parse_args(flags)), role="scheduler")
    deep_gemm_wrapper.update_deep_gemm_config(0)
    return deep_gemm_wrapper, sys.modules[SWEEPS]


def own_sweep(max_m, flags):
    """What SGLang does at the first call of each of DeepSeek-V3's shapes under DeepEP."""
    _, sweeps = configure(flags)
    if max_m:
        del sweeps._BUILTIN_M_LIST[max_m:]
    kinds = sweeps.DeepGemmKernelType
    calls = [(kinds.GEMM_NT_F8F8BF16, *shape, 1) for shape in DENSE]
    for kind in (kinds.GROUPED_GEMM_NT_F8F8BF16_CONTIG, kinds.GROUPED_GEMM_NT_F8F8BF16_MASKED):
        calls += [(kind, *shape) for shape in EXPERTS]
    # Contiguous kernels start at 128 rows, so they go last, with that M added.
    for kind, n, k, groups in sorted(calls, key=lambda call: "CONTIG" in call[0].name):
        if max_m and "CONTIG" in kind.name:
            sweeps._BUILTIN_M_LIST.append(128)
        with sweeps.deep_gemm_execution_hook(1, n, k, groups, kind):
            pass
    return {"top": sweeps._BUILTIN_M_LIST[-1]}


def product(wrapper, n, k):
    def fp8(rows, block):
        scales = torch.empty(-(-rows // block), k // 128, device="cuda")
        return torch.empty(rows, k, dtype=torch.float8_e4m3fn, device="cuda"), scales

    wrapper.gemm_nt_f8f8bf16(fp8(8, 1), fp8(n, 128), torch.empty(8, n, dtype=torch.bfloat16, device="cuda"))


if __name__ == "__main__":
    logging.basicConfig()
    print(json.dumps(globals()[sys.argv[1]](int(sys.argv[2]), sys.argv[3:])))
