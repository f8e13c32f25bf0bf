"""Sets up FlashInfer's all-reduce in CuTe DSL as rank 0 of 8, and prints what that asks of the JITs. None is built."""

import json
import os

import torch

from dgprecompile.jits import OTHER_JITS
from dgprecompile.rehearsal.stage import peers
from dgprecompile.rehearsal.stage.builds import Forks
from dgprecompile.rehearsal.stage.patching import Patches

events = []
builds = Forks({"roots": {"cute_dsl": OTHER_JITS["cute_dsl"].root_here()}}, lambda **event: events.append(event))
Patches(print).add([*peers.STUBS, *(stub for jit in OTHER_JITS.values() for stub in jit.stubs(builds))])
del os.environ["LD_PRELOAD"]

from flashinfer.comm import mnnvl, mnnvl_cutedsl_ar  # noqa: E402

torch.distributed.init_process_group("nccl", world_size=8, rank=0)
mnnvl_cutedsl_ar.MNNVLCuteDSLAllReduceFusionWorkspace(8, 0, 16, 8192, torch.bfloat16)
assert not mnnvl.is_multicast_supported(0)
print(json.dumps({kind: [event[kind] for event in events if kind in event] for kind in ("name", "left", "skipped")}))
