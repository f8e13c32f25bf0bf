"""Loads a plan through the launch hook. Usage: load CACHE PLAN_KEYWORDS_AS_JSON [--no-mirror | --budget=BYTES]"""

import json
import sys
from contextlib import contextmanager
from dataclasses import asdict

import torch

import dgprecompile
from dgprecompile.launch import loader
from warmup import memory


def main():
    seen, zeros = {}, loader.zeros

    @contextmanager
    def watched(span, mirrored):
        """Each call reads, as counts and indices, what the calls before it have left."""
        with zeros(span, mirrored) as buffer:
            yield buffer
            seen["peak"] = max(seen.get("peak", 0), torch.cuda.max_memory_reserved())  # counting takes memory too
            seen["changed_bytes"] = sum(part.count_nonzero().item() for part in buffer.split(8 << 20))
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    if torch.ones(1, device="cuda").item():  # everything reads as zero on the dry device
        loader.zeros = watched
    if "--no-mirror" in sys.argv:
        memory._PINNED = 0  # the driver refuses this, as one without virtual memory management refuses anything
    budget = next((int(word.partition("=")[2]) for word in sys.argv[3:] if word.startswith("--budget=")), None)
    plan = dgprecompile.plan(gpu="h200", **json.loads(sys.argv[2]))
    result = dgprecompile.warm_up(plan, sys.argv[1], memory_budget=budget)
    torch.cuda.synchronize()
    print(json.dumps({**asdict(result), **seen}, default=str))


if __name__ == "__main__":
    main()
