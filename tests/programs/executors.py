"""Checks what the executors assume of DeepGEMM, on the dry device. Usage: executors ENGINE GPU FOLDER"""

import json
import os
import sys
from pathlib import Path

import torch

import dgprecompile
from dgprecompile.core import gpus
from dgprecompile.discovery.sweeper import DryTracer
from dgprecompile.engines import find_stack
from dgprecompile.host import stand_ins
from warmup import DeepGemm, Executor, Form, Operand, Shape, import_deep_gemm, memory_bytes, zeros
from warmup.executor import bind
from warmup.kinds import gemm

KINDS = [
    *("normal:2112x7168", "contiguous:4096x7168x32", "masked:7168x2048x32", "block32:512x1024", "mla_bmm:512x128x16"),
    *("bf16_normal:256x7168", "bf16_contiguous:512x1024x4", "bf16_masked:512x1024x4"),
    *("fp4_contiguous:512x1024x4", "fp4_masked:512x1024x4", "einsum:1024x4096x2", "prenorm:24x16384"),
    *("logits:64x128", "paged_logits:64x128", "paged_metadata:64x128", "mxfp8_einsum:1024x4096x2"),
    "bf16_invariant:256x7168",
]
MS = [1, 2, 3, 15, 16, 17, 32, 33, 64, 65, 127, 128, 129, 256, 384, 1000, 1024, 4096, 8192, 16384]


def peak_of(executor, m, form):
    """With a buffer of its own for each operand, as torch's allocator counts it."""

    def allocate(operand: Operand):
        storage = torch.empty(operand.nbytes, dtype=torch.uint8, device="cuda")
        return storage.view(getattr(torch, operand.dtype)).as_strided(operand.shape, operand.strides)

    call = executor.describe(m, form)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    kwargs = {name: bind(value, allocate) for name, value in call.kwargs.items()}
    executor.library.function(call.function)(*bind(call.args, allocate), **kwargs)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def main():
    engine, gpu, folder = sys.argv[1], gpus.parse(sys.argv[2]), Path(sys.argv[3])
    stack = find_stack(engine, gpu)
    recorder = stand_ins.recorder(folder, stack.toolchain.nvcc)
    os.environ.update(DG_JIT_CACHE_DIR=str(folder / "jit"), DG_JIT_NVCC_COMPILER=str(recorder))
    library, tracer = DeepGemm(import_deep_gemm(stack.library.module, stack.library.folder)), DryTracer()
    seen = {"rejected": [], "kernels": {}, "only_served": [], "memory": {}, "buffer_matters": []}

    with zeros(64 << 30, mirrored=False) as buffer:

        def reached(executor, m, layout):
            with executor.configured(0):
                executor.launcher(buffer)(m, Form(layout))
            return set(tracer.take().split())

        for text in KINDS:
            try:
                shape = dgprecompile.plan(shapes=[text], engine=engine, gpu=gpu).shapes[-1].shape
                executor = Executor(library, shape, gpu.target)
                first, *others = executor.kind.layouts(shape)
                ms = [m for m in MS if m % executor.step() == 0 and (m <= 1024 or "paged" not in text)]
                found = {m: reached(executor, m, first) for m in ms}
            except (dgprecompile.InputError, RuntimeError, TypeError):
                seen["rejected"].append(text.partition(":")[0])
                continue
            seen["kernels"][shape.kind] = len(set().union(*found.values()))
            if "served" in others and any(reached(executor, m, "served") - found[m] for m in ms):
                seen["only_served"].append(shape.kind)
            seen["memory"][shape.kind] = peak_of(executor, 384, Form(first)) - memory_bytes(shape, 384, *gpu.target)
            tracer.take()

        if engine == "sglang":
            plain, bounded = (Executor(library, Shape("logits", 64, 128, style=s), gpu.target) for s in ("", "bounded"))
            seen["bounded_is_another_kernel"] = reached(plain, 384, "served").isdisjoint(
                reached(bounded, 384, "served")
            )
            planned = memory_bytes(bounded.shape, 384, *gpu.target)
            seen["memory"]["bounded logits"] = peak_of(bounded, 384, Form("served")) - planned
            tracer.take()

        executor = Executor(library, Shape("masked", 7168, 2048, 32), gpu.target)
        small = {m: reached(executor, m, "rows") for m in MS}
        for gemm.MASKED_ROWS in (256, 1024, 16384):
            seen["buffer_matters"] += [m for m in MS if reached(executor, m, "rows") != small[m]]
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
