"""Servers that use the launch hook. Each function runs under `ranks`."""

import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from types import SimpleNamespace

import torch

import dgprecompile
from dgprecompile import DeepGemmKernelType, deep_gemm_execution_hook
from tests.programs.coordination import as_under_torchrun, fork_a_helper
from tests.support import MAX_M, SHAPES, compiles, fake_nvcc

DENSE = DeepGemmKernelType.GEMM_NT_F8F8BF16


def _plan(shapes=SHAPES, max_m=MAX_M):
    return dgprecompile.plan(shapes=shapes, max_m=max_m, gpu="h200")


def _launches():
    """What the dry device has run since the last time."""
    take = ctypes.CDLL("libcuda.so.1").dry_take_launches
    take.restype = ctypes.c_char_p
    return [os.path.basename(os.path.dirname(line)) for line in take().decode().splitlines()]


def _on_its_node(place):
    as_under_torchrun(place)
    node = place.folder / f"node-{place.node}"
    os.environ.update(DG_JIT_NVCC_COMPILER=str(node / "nvcc"), DG_JIT_CACHE_DIR=str(node / "jit"))
    return node


def cold_launch(place):
    _on_its_node(place)
    launch = dgprecompile.Launch(_plan(SHAPES[:1], 16))
    result = launch.finish()
    every_node_is_done = all(len(compiles(node)) == result.kernels for node in place.folder.glob("node-*"))
    # A draft model, on the last rank alone.
    if place.rank == place.size - 1:
        dgprecompile.warm_up(_plan(SHAPES[:1], 8), meet=False)
    return {**asdict(result), "launched": sorted(set(_launches())), "every_node_is_done": every_node_is_done}


def trainer(place):
    """Rank 0 does not serve."""
    _on_its_node(place)
    serving = torch.distributed.new_group([1, 2])
    result = (
        asdict(dgprecompile.Launch(_plan(SHAPES[:1], 16), group=serving, timeout=100).finish()) if place.rank else {}
    )
    torch.distributed.barrier()
    return result


def leader_is_killed(place):
    node = _on_its_node(place)
    launch = dgprecompile.Launch(_plan(SHAPES[:1], 16))
    if place.rank == place.size - place.each:
        while not (node / "nvcc.log").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    launch.finish()


def _pipes_and_locks():
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            found.add(os.readlink(f"/proc/self/fd/{name}"))
    return {each for each in found if each.startswith(("pipe:", "socket:")) or each.endswith(("/lock", "/owner"))}


def forks_workers(place, cache):
    """Eight as the launch starts. A fork at any later moment would inherit what is `opened`."""
    seen = {}
    for name, plan in {"warm": _plan(), "cold": _plan(["normal:256x768"], 1)}.items():
        before, opened = _pipes_and_locks(), set()
        launch = dgprecompile.Launch(plan, cache)
        workers = [fork_a_helper(100) for _ in range(8)]
        while not launch._alone.done():
            opened |= _pipes_and_locks() - before
            time.sleep(0.005)
        compiled = launch.finish().compiled
        living = [pid for pid in workers if not os.waitpid(pid, os.WNOHANG)[0]]
        seen[name] = {"compiled": compiled, "opened": sorted(opened), "living workers": len(living)}
        for pid in living:
            os.kill(pid, signal.SIGKILL)
    launch = dgprecompile.Launch(_plan(), cache)
    if (pid := os.fork()) == 0:
        try:
            launch.finish()
        except Exception as error:
            (place.folder / "fork").write_text(type(error).__name__)
        os._exit(0)
    os.waitpid(pid, 0)
    return {**seen, "finish in a fork": (place.folder / "fork").read_text()}


def _launch_until_it_compiles(place, **options):
    node = _on_its_node(place)
    launch = dgprecompile.Launch(_plan(SHAPES[:1], 16), **options)
    while not (node / "compilers").exists():
        time.sleep(0.01)
    return launch


def killed_with_a_helper(place):
    launch = _launch_until_it_compiles(place)
    if place.rank == 0:
        (place.folder / "helper").write_text(str(fork_a_helper(150)))
        os.kill(os.getpid(), signal.SIGKILL)
    launch.finish()


def bake_is_stuck(place):
    _launch_until_it_compiles(place, timeout=0.2).finish()


def replicas(place):
    """Plain data parallelism: no group joins these ranks, and each is a leader."""
    _on_its_node(place)
    return asdict(dgprecompile.warm_up(_plan(SHAPES[:1], 16)))


def in_a_daemon(place):
    import multiprocessing

    _on_its_node(place)
    multiprocessing.current_process().daemon = True
    return asdict(dgprecompile.warm_up(_plan(SHAPES[:1], 16)))


def warm_launch(place, cache):
    import deep_gemm

    os.environ["DG_JIT_CACHE_DIR"] = cache
    deep_gemm.set_num_sms(100)
    seen = {"no_budget": asdict(dgprecompile.warm_up(_plan(), cache, memory_budget=1 << 20))}
    reserved = torch.cuda.memory_reserved()
    seen["result"] = asdict(dgprecompile.warm_up(_plan(), cache))
    seen["launches"] = _launches() if "LD_PRELOAD" in os.environ else None
    return {**seen, "num_sms": deep_gemm.get_num_sms(), "kept_bytes": torch.cuda.memory_reserved() - reserved}


def misses_after_launch(place, cache):
    import deep_gemm

    os.environ["DG_JIT_CACHE_DIR"] = cache
    dgprecompile.warm_up(_plan())
    result = dgprecompile.warm_up(_plan())
    deep_gemm.get_mn_major_tma_aligned_tensor(torch.empty(8, 6, device="cuda"))
    return {"cache_dir": result.cache_dir, "compiled": result.compiled}


def replays_a_setting_with_no_getter(place, cache):
    """A GEMM's kernel shows whether the setting is still in force."""
    import deep_gemm

    def product():
        a, b = (torch.empty(rows, 512, dtype=torch.float8_e4m3fn, device="cuda") for rows in (8, 256))
        scales = [torch.empty(rows, 4, device="cuda") for rows in (8, 2)]
        out = torch.empty(8, 256, dtype=torch.bfloat16, device="cuda")
        deep_gemm.fp8_gemm_nt((a, scales[0]), (b, scales[1]), out, compiled_dims="nk")
        return _launches()

    os.environ["DG_JIT_CACHE_DIR"] = cache
    with dgprecompile.record(calls := place.folder / "calls"):
        deep_gemm.set_ignore_compile_dims(True)
        before = product()
    result = dgprecompile.warm_up(dgprecompile.plan(replay=[calls], max_m=8, gpu="h200"))
    return {"left": set(before) <= set(result.not_loaded), "same kernels": product()[-len(before) :] == before}


def entry_vanishes(place, cache):
    """Between the check and the load, so that DeepGEMM misses, and fails or compiles."""
    import shutil

    import deep_gemm

    launch = dgprecompile.Launch(_plan(SHAPES[:1], 16), cache)
    deep_gemm.set_num_sms(100)
    launch._alone.result()
    shutil.rmtree(next(path for path in (place.folder / "copy/cache").iterdir() if "transpose" in path.name))
    reserved = torch.cuda.memory_reserved()
    try:
        seen = asdict(launch.finish())
    except Exception as error:
        seen = {"raised": str(error)}
    return {**seen, "num_sms": deep_gemm.get_num_sms(), "kept_bytes": torch.cuda.memory_reserved() - reserved}


def first_uses(place):
    import deep_gemm

    node, seen = _on_its_node(place), {}
    del os.environ["DG_JIT_CACHE_DIR"]  # the hook must point DeepGEMM at the cache before it asks it anything
    os.environ["SGLANG_DG_CACHE_DIR"] = str(node / "jit")
    dgprecompile.update_deep_gemm_config(3, SimpleNamespace(chunked_prefill_size=8192, base_gpu_id=2), max_m=16)

    def use(m=4):
        with deep_gemm_execution_hook(m, 256, 512, 1, DENSE):
            pass

    use(0)
    seen["m = 0"] = (node / "jit").exists()
    fake_nvcc(node, "exit 1")
    try:
        use()
    except dgprecompile.BakeError:
        seen["failed"] = True
    fake_nvcc(node)
    (node / "nvcc.log").unlink()
    threads = [threading.Thread(target=use) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    seen["threads"] = [len(compiles(node)), len(_launches())]
    use(9)
    seen["again"] = [len(compiles(node)), len(_launches())]
    deep_gemm.set_num_sms(64)
    use()
    seen["fewer SMs"] = [len(compiles(node)), deep_gemm.get_num_sms()]
    return seen


def first_use_without_the_first_rank(place):
    _on_its_node(place)
    dgprecompile.update_deep_gemm_config(place.local, max_m=16)
    with deep_gemm_execution_hook(place.rank, 256, 512, 1, DENSE):  # rank 0 has no tokens
        return len(set(_launches()))


def first_use_under_a_dry_capture(place):
    """The dry device cannot capture, so torch is made to say that it does."""
    torch.cuda.is_current_stream_capturing = lambda: True
    with deep_gemm_execution_hook(4, 256, 512, 1, DENSE):
        return "deep_gemm" in sys.modules


def first_use_under_capture(place, cache):
    from dgprecompile.launch import loader

    dgprecompile.update_deep_gemm_config(0, max_m=MAX_M, cache_dir=cache)
    shape, x = next(iter(_plan().requests)), torch.ones(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), deep_gemm_execution_hook(4, 256, 512, 1, DENSE):
        x += 1
    during = loader.is_covered(shape)
    with deep_gemm_execution_hook(4, 256, 512, 1, DENSE):
        return [during, loader.is_covered(shape)]
