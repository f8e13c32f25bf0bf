"""The warm-up that servers do today: one process launches every M of every shape in turn.

It uses nothing of dgprecompile, so it is both the benchmark's baseline and an independent test of a cache.
Usage: python -m scripts.stock_sweep {full,fast} MAX_M SHAPE...
"""

from __future__ import annotations

import json
import sys
import time

import deep_gemm
import torch


def m_list(mode: str, top: int) -> list[int]:
    """`fast` keeps 512 Ms of each octave above 1024."""
    return [m for m in range(1, top + 1) if mode == "full" or m == top or m % max(1, 1 << m.bit_length() >> 10) == 0]


def quantized(*shape: int, block_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    *groups, rows, k = shape
    scales = torch.ones(*groups, -(-rows // block_rows), -(-k // 128), device="cuda")
    return torch.empty(shape, dtype=torch.float8_e4m3fn, device="cuda"), scales


def sweep(shape: str, ms: list[int]) -> None:
    kind, sizes = shape.split(":")
    n, k, *groups = map(int, sizes.split("x"))
    rows = (*groups, ms[-1]) if kind == "masked" else (ms[-1],)
    (a, a_scales), b = quantized(*rows, k, block_rows=1), quantized(*groups, n, k, block_rows=128)
    out = torch.empty(*rows, n, dtype=torch.bfloat16, device="cuda")
    layout = torch.zeros(rows[0], dtype=torch.int32, device="cuda")
    alignment = deep_gemm.get_mk_alignment_for_contiguous_layout()
    for m in ms:
        if kind == "normal":
            deep_gemm.fp8_gemm_nt((a[:m], a_scales[:m]), b, out[:m])
        elif kind == "masked":
            deep_gemm.fp8_m_grouped_gemm_nt_masked((a, a_scales), b, out, layout, m)
        elif m % alignment == 0:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous((a[:m], a_scales[:m]), b, out[:m], layout[:m])
    torch.cuda.synchronize()


def main() -> None:
    mode, top, *shapes = sys.argv[1:]
    torch.cuda.synchronize()
    started = time.perf_counter()
    for shape in shapes:
        sweep(shape, m_list(mode, int(top)))
        torch.cuda.empty_cache()
    print(json.dumps({"inner_seconds": time.perf_counter() - started, "gpu_bytes": torch.cuda.max_memory_reserved()}))


if __name__ == "__main__":
    main()
