"""Allocates under the guard inside torch's own pool, and prints what happened to the pool."""

import json
from contextlib import suppress

import torch

from symm_guard import suspend_pools


def state(pool):
    return [(s["total_size"], s["allocated_size"]) for s in pool.snapshot()]


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def main():
    pool, seen = torch.cuda.MemPool(), {}
    with torch.cuda.use_mem_pool(pool):
        held = [allocate(1024)]
        before, reserved = state(pool), torch.cuda.memory_reserved()
        with suspend_pools():
            inside = [allocate(1024), allocate(64 << 20)]
            with suspend_pools():
                inside.append(allocate(1024))
            inside.append(allocate(1024))
            seen["untouched inside"] = state(pool) == before
            del inside
        seen["memory given back"] = torch.cuda.memory_reserved() == reserved
        with suppress(KeyError), suspend_pools():
            raise KeyError
        held.append(allocate(1024))
        seen["in force again"] = state(pool)[0][1] == before[0][1] + 1024
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
