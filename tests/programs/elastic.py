"""A worker of torchrun whose first attempt fails, and leaves keys in the agents' store. Usage: elastic FOLDER"""

import json
import os
import sys
import time
from pathlib import Path

import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401

import symm_guard

folder = Path(sys.argv[1])
failed = folder / "failed"
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("fake", store=store, rank=rank, world_size=size)  # gloo may take old addresses from that store

if not (started := folder / f"started-{os.getppid()}").exists():
    started.touch()
    if rank == 0:
        symm_guard.NodeJob(int).cancel(OSError("in the first attempt"))
        failed.touch()
        time.sleep(100)
    while not failed.exists():
        time.sleep(0.02)
    os._exit(1)

# Rank 1 is first, so that it meets only the old keys.
while rank == 0 and not (folder / "waiting").exists():
    time.sleep(0.02)
seen = {"restarts": int(os.environ["TORCHELASTIC_RESTART_COUNT"])}
try:
    job = symm_guard.NodeJob(int, timeout=30)
    (folder / "waiting").touch()
    seen["outcome"] = [job.wait(lambda: "met"), symm_guard.run_once_per_node(int, timeout=30)]
except symm_guard.PeerError as error:
    seen["outcome"] = str(error)
(folder / f"rank-{rank}.json").write_text(json.dumps(seen))
