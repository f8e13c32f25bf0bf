"""The benchmark's rows that need a process of their own: python -m scripts.benchmark_steps STEP PATH"""

from __future__ import annotations

import csv
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import dgprecompile
from dgprecompile.compiler import ptx
from dgprecompile.compiler.batch import batch_key, body_of
from dgprecompile.compiler.builder import Builder
from dgprecompile.core import elf
from dgprecompile.core.fingerprint import digest
from dgprecompile.core.kernels import Kernel
from dgprecompile.discovery.driver import discover
from dgprecompile.engines import find_stack
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.host.toolchain import find_toolchain
from scripts import workload

CORES = len(os.sched_getaffinity(0))


def _plan() -> dgprecompile.Plan:
    return dgprecompile.plan(shapes=workload.SHAPES, engine="sglang", gpu="h200")


def _kernels(path: Path) -> list[Kernel]:
    kernels: list[Kernel] = pickle.loads(path.read_bytes())
    return kernels


def code_digest(cubins: list[bytes]) -> str:
    """Equal only for the same kernels with the same machine code."""
    return digest(sorted((name, code.hex()) for cubin in cubins for name, code in elf.machine_code(cubin).items()))[:16]


def _nvcc(arguments: list[str], file: str, text: bytes, output: str) -> tuple[bytes, dict[str, float]]:
    """What nvcc wrote, and the seconds of each of its phases, which are single-threaded."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, file).write_bytes(text)
        subprocess.run([find_toolchain().nvcc, *arguments, "--time=phases.csv"], cwd=folder, check=True)
        with Path(folder, "phases.csv").open() as stream:
            phases = {row[1].strip(): float(row[6]) / 1000 for row in list(csv.reader(stream))[1:]}
        return Path(folder, output).read_bytes(), phases


def kernels(path: Path) -> dict[str, Any]:
    """Writes the list that the compile rows are handed for free."""
    plan = _plan()
    found: list[Kernel] = []
    with ChildProcesses() as children:
        discover(children, find_stack(plan.engine, plan.gpu), plan.requests, CORES, found.append)
    path.write_bytes(pickle.dumps(found))
    return {"kernels": len(found)}


def stock_nvcc(path: Path) -> dict[str, Any]:
    def compile_one(kernel: Kernel) -> bytes:
        return _nvcc(list(kernel.arguments), "kernel.cu", kernel.source, "kernel.cubin")[0]

    with ThreadPoolExecutor(CORES) as pool:
        cubins = list(pool.map(compile_one, _kernels(path)))
    return {"kernels": len(cubins), "code": code_digest(cubins)}


def compile_step(path: Path) -> dict[str, Any]:
    cubins: list[bytes] = []
    with (
        ChildProcesses() as children,
        Builder(children, find_toolchain().nvcc, lambda _, cubin: cubins.append(cubin), CORES) as builder,
    ):
        for kernel in _kernels(path):
            builder.add(kernel)
    return {"kernels": len(cubins), "code": code_digest(cubins)}


def floor(path: Path) -> dict[str, Any]:
    """cicc on one batch for each family, then ptxas on each kernel: all the work that cannot be saved."""
    families = defaultdict(list)
    for kernel in _kernels(path):
        families[batch_key(kernel)].append(kernel)
    cicc, modules = 0.0, []
    for key, family in families.items():
        assert key is not None
        flags = [re.sub("cubin$", "ptx", argument) for argument in key.arguments]
        text, phases = _nvcc(flags, "kernel.cu", key.includes + ptx.merge(list(map(body_of, family))), "kernel.ptx")
        parts = ptx.split(text.decode(), len(family))
        assert parts is not None
        cicc += phases["cicc"]
        flags = [
            argument.replace("kernel.cu", "kernel.ptx") if argument == "kernel.cu" else argument
            for argument in key.arguments
        ]
        modules += [(flags, part.encode()) for part in parts]
    with ThreadPoolExecutor(CORES) as pool:
        built = list(pool.map(lambda module: _nvcc(module[0], "kernel.ptx", module[1], "kernel.cubin"), modules))
    ptxas = [phases["ptxas"] for _, phases in built]
    return {
        "kernels": len(built),
        "code": code_digest([cubin for cubin, _ in built]),
        "cicc_seconds": cicc,
        "ptxas_seconds": sum(ptxas),
        "longest_ptxas_seconds": max(ptxas),
        "inner_seconds": (cicc + sum(ptxas)) / CORES,
    }


def launch(cache: Path, watch_memory: bool = False) -> dict[str, Any]:
    """The hook in a process that, like a server, has torch, DeepGEMM and a CUDA context already."""
    import deep_gemm  # noqa: F401
    import torch

    torch.ones(1, device="cuda").zero_()
    warm_up, plan = dgprecompile.warm_up, _plan()
    free, over = [torch.cuda.mem_get_info()[0]], threading.Event()

    def watch() -> None:
        while watch_memory and not over.wait(0.0005):
            free.append(torch.cuda.mem_get_info()[0])

    watcher = threading.Thread(target=watch)
    watcher.start()
    started = time.perf_counter()
    result = warm_up(plan, cache)
    seconds = time.perf_counter() - started
    over.set()
    watcher.join()
    if result.compiled or result.compiled_while_loading or result.not_loaded:
        raise SystemExit(f"the cache was not warm: {result}")
    names = {"hook": dgprecompile.deep_gemm_execution_hook, "kind": dgprecompile.DeepGemmKernelType.GEMM_NT_F8F8BF16}
    calls = timeit.repeat("with hook(16, 4096, 512, 1, kind): pass", globals=names, number=100_000, repeat=5)
    timings = {"inner_seconds": seconds, "first_use_microseconds": sorted(calls)[2] * 10}
    return {"gpu_bytes": free[0] - min(free)} if watch_memory else {"kernels": result.loaded, **timings}


def launch_memory(cache: Path) -> dict[str, Any]:
    return launch(cache, watch_memory=True)


if __name__ == "__main__":
    steps = {step.__name__: step for step in (kernels, stock_nvcc, compile_step, floor, launch, launch_memory)}
    print(json.dumps(steps[sys.argv[1]](Path(sys.argv[2]))))
