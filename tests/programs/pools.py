"""Two NCCL ranks with a registered pool. Each function runs under `ranks`, on a real GPU."""

import os

import torch
import torch.distributed as dist

import dgprecompile
from symm_guard import CaptureError, SymmetricPool, SymmGuardError, run_once_per_node, suspend_pools
from tests.support import MAX_M, SHAPES


def _all_reduce_is_right(pool):
    buffer = pool.empty(4096, dtype=torch.float32).fill_(dist.get_rank() + 1)
    dist.all_reduce(buffer)
    return bool((buffer == 3).all())


def unguarded_warmup(place, cache):
    from scripts.stock_sweep import sweep  # it imports DeepGEMM, which must wait until after the fork

    os.environ["DG_JIT_CACHE_DIR"] = cache
    cpu = dist.new_group(backend="gloo")
    pool = SymmetricPool()
    assert _all_reduce_is_right(pool)
    (place.folder / f"started-{place.rank}").touch()
    with pool.use():
        if place.rank == 0:
            sweep(SHAPES[1], [MAX_M])
    dist.all_reduce(torch.zeros(1), group=cpu)


def guarded_warmup(place, cache):
    with SymmetricPool() as pool:
        assert _all_reduce_is_right(pool)
        before = pool.layout()
        with pool.use():
            result = dgprecompile.warm_up(dgprecompile.plan(shapes=SHAPES, max_m=MAX_M), cache)
            if place.rank == 0:  # and one rank alone meets a new shape, too large for the pool
                dgprecompile.update_deep_gemm_config(0, max_m=128, cache_dir=cache)
                with dgprecompile.deep_gemm_execution_hook(128, 4096, 7168, 32, dgprecompile.DeepGemmKernelType(2)):
                    pass
        run_once_per_node(lambda: None)
        seen = {"loaded": result.loaded, "unchanged": pool.layout() == before, "sums": _all_reduce_is_right(pool)}
        run_once_per_node(lambda: None)
    return seen


def pool_features(place):
    seen = {}
    pool = SymmetricPool()
    first = pool.empty(1 << 20, dtype=torch.float32)
    address, window = first.data_ptr(), pool.find(first[16:])
    seen["found by a view"] = window.address + window.offset == address + 64
    seen["plain tensors are not found"] = pool.find(torch.empty(8, device="cuda")) is None
    seen["counts"] = pool.usage()[2:] == (1, 4 << 20)
    del first
    seen["freed"] = pool.usage().buffers_in_use == 0
    seen["reused"] = pool.empty(1 << 20, dtype=torch.float32).data_ptr() == address
    seen["sums"] = _all_reduce_is_right(pool)

    source, graph = torch.zeros(1024, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        with pool.use():
            captured = source + 1
        dist.all_reduce(captured)
        try:
            with suspend_pools():
                seen["guard refuses under capture"] = False
        except CaptureError:
            seen["guard refuses under capture"] = True
    source.fill_(place.rank)
    graph.replay()
    seen["works in a graph"] = bool((captured == 3).all()) and pool.find(captured) is not None
    del graph, captured
    run_once_per_node(lambda: None)

    try:
        with pool.use(), pool.use():
            pool.close()
    except SymmGuardError:
        seen["not closed in use"] = True
    reserved, size = torch.cuda.memory_reserved(), pool.usage().reserved_bytes
    pool.close()
    seen["released"] = torch.cuda.memory_reserved() <= reserved - size
    run_once_per_node(lambda: None)
    dist.destroy_process_group()
    return seen
