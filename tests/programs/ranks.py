"""Runs a function on several ranks, and prints how each one ended.

Usage: ranks MODULE:FUNCTION BACKEND RANKS NODES SECONDS FOLDER [ARGUMENT...]
The ranks are forked after torch is imported, which saves most of their start-up.
"""

import importlib
import json
import os
import signal
import socket
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

# Two NCCL ranks on one GPU: each must believe that the other is on another host.
ONE_GPU = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_CUMEM_ENABLE": "1", "NCCL_RAS_ENABLE": "0"}


def be_rank(function, backend, place, port, arguments):
    device = None
    if backend == "nccl":
        os.environ.update(ONE_GPU, NCCL_HOSTID=f"rank-{place.rank}")
        device = torch.device("cuda", 0)
        torch.cuda.set_device(device)
    if backend != "none":
        address = f"tcp://127.0.0.1:{port}"
        dist.init_process_group(backend, address, timedelta(seconds=100), place.size, place.rank, device_id=device)
    try:
        outcome = {"result": function(place, *arguments)}
    except Exception as error:
        traceback.print_exc()
        outcome = {"error": f"{type(error).__name__}: {error}"}
    (place.folder / f"rank-{place.rank}.json").write_text(json.dumps(outcome, default=str))


def main():
    target, backend, size, nodes, seconds, folder, *arguments = sys.argv[1:]
    module, name = target.split(":")
    function = getattr(importlib.import_module(f"tests.programs.{module}"), name)
    size, each, folder = int(size), int(size) // int(nodes), Path(folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    running = {}
    for rank in range(size):
        pid = os.fork()
        if pid == 0:
            try:
                place = SimpleNamespace(
                    rank=rank, size=size, node=rank // each, local=rank % each, each=each, folder=folder
                )
                be_rank(function, backend, place, port, arguments)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        running[pid] = rank

    outcomes, deadline = [None] * size, time.monotonic() + float(seconds)
    while running and time.monotonic() < deadline:
        pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
        if not pid:
            time.sleep(0.02)
        elif os.WIFSTOPPED(status):
            outcomes[running[pid]] = {"frozen": True}
        else:
            file = folder / f"rank-{running[pid]}.json"
            outcomes[running.pop(pid)] = json.loads(file.read_text()) if file.exists() else {"died": status}
        if all(outcomes):
            break
    for pid in running:
        os.kill(pid, signal.SIGKILL)
    print(json.dumps([outcome or {"hung": True} for outcome in outcomes]))
    os._exit(0)


if __name__ == "__main__":
    main()
