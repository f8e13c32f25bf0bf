"""Launches Triton kernels in a few batches, as a rehearsal does, and then with every size and rank. None is compiled.

Prints the kernels that each of the three phases asked for.
"""

import json
import os
import tempfile

import torch
import triton
import triton.language as tl
from torch.testing._internal.distributed.fake_pg import FakeStore

from dgprecompile.jits import OTHER_JITS
from dgprecompile.rehearsal.stage.builds import Forks
from dgprecompile.rehearsal.stage.patching import Patches

REQUESTS, TOKENS, RANKS = 64, 512, 8


@triton.jit
def scatter(slots, requests, tokens, hidden, width: tl.constexpr):
    tl.store(slots + tl.arange(0, width), requests + tokens + hidden)


@triton.jit
def per_layer(slots, layer):
    tl.store(slots, layer)


@triton.jit
def mask(slots, rows, count):
    tl.store(slots, count)


@triton.jit
def gather(slots, count, tp_rank, dcp_rank: tl.constexpr, dcp_world_size: tl.constexpr, lora_rank: tl.constexpr):
    tl.store(slots, count + tp_rank + dcp_rank + lora_rank)


def step(requests, tokens, first_slot, rank=0):
    gather[(1,)](SLOTS, requests, rank, rank % 4, 4, 16)
    scatter[(requests,)](SLOTS[first_slot:], requests, tokens, 4096, triton.next_power_of_2(requests))
    for layer in (2, 3, 5):
        per_layer[(1,)](SLOTS, layer)
    mask[(1,)](SLOTS, SLOTS if requests % 17 == 0 or tokens == TOKENS else None, requests)


torch.distributed.init_process_group("fake", store=FakeStore(), world_size=RANKS, rank=0)
events, phases, SLOTS = [], {}, torch.empty(4096, dtype=torch.int64, device="cuda")
settings = {"roots": {"triton": triton.knobs.cache.dir}, "slots": (tempfile.mkdtemp(), 1, 1 << 40), "seconds": 0}
builds = Forks(settings, lambda **event: events.append(event))
Patches(print).add(OTHER_JITS["triton"].stubs(builds))
del os.environ["LD_PRELOAD"]


def end(phase):
    phases[phase] = [event.get("name") or event for event in events]
    events.clear()


for builds.batch, sizes in {"a": (2, 7, 3), "b": (3, 101, 11), "c": (5, 9, 5), "d": (17, 333, 7)}.items():
    step(*sizes)
end("traffic")
builds.finish([REQUESTS, TOKENS])
end("derived")
for requests in range(1, REQUESTS + 1):
    for tokens in (1, 2, 16, 33, TOKENS):
        step(requests, tokens, requests + tokens)
    for rank in range(RANKS):
        step(requests, 2, 0, rank)
end("serving")
print(json.dumps(phases))
