"""Launches three Triton kernels in a few batches, as a rehearsal does, and then with every size. Nothing is compiled.

Prints the kernels that each of the three phases asked for.
"""

import json
import os
import tempfile

import torch
import triton
import triton.language as tl

from dgprecompile.jits import OTHER_JITS
from dgprecompile.rehearsal.stage.builds import Forks
from dgprecompile.rehearsal.stage.patching import Patches

REQUESTS, TOKENS = 64, 512


@triton.jit
def scatter(slots, requests, tokens, hidden, width: tl.constexpr):
    tl.store(slots + tl.arange(0, width), requests + tokens + hidden)


@triton.jit
def per_layer(slots, layer):
    tl.store(slots, layer)


@triton.jit
def mask(slots, rows, count):
    tl.store(slots, count)


def step(requests, tokens, first_slot):
    scatter[(requests,)](SLOTS[first_slot:], requests, tokens, 4096, triton.next_power_of_2(requests))
    for layer in (2, 3, 5):
        per_layer[(1,)](SLOTS, layer)
    mask[(1,)](SLOTS, SLOTS if requests % 17 == 0 or tokens == TOKENS else None, requests)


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
end("serving")
print(json.dumps(phases))
