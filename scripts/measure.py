"""Runs a command, and measures all the processes that it starts."""

from __future__ import annotations

import ctypes
import json
import os
import resource
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _memory_of_children() -> int:
    """Proportional set sizes, so that pages shared after a fork count once."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += child.memory_full_info().pss
    return total


def measure(command: Sequence[str], env: Mapping[str, str] | None = None, cores: int | None = None) -> dict[str, Any]:
    """Wall time, CPU time and peak host memory, with the JSON object that ends the command's output, if any."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that orphans' CPU time counts too
    if cores:
        command = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores])), *command]
    peak, over = 0, threading.Event()

    def sample() -> None:
        nonlocal peak
        pause = 0.05
        while not over.wait(pause):
            peak, pause = max(peak, _memory_of_children()), min(2 * pause, 1.5)

    sampler = threading.Thread(target=sample)
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        cpu, started = _cpu_seconds(), time.perf_counter()
        sampler.start()
        status = subprocess.call(command, env={**os.environ, **(env or {})}, stdout=out, stderr=err)
        wall = time.perf_counter() - started
        over.set()
        sampler.join()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        out.seek(0)
        err.seek(0)
        if status != 0:
            raise SystemExit(f"{' '.join(command)} ended with status {status}:\n{err.read()[-3000:]}")
        printed = out.read()
    reported = json.loads(printed[printed.index("{") :]) if "{" in printed else {}
    return {**reported, "wall_seconds": wall, "cpu_seconds": _cpu_seconds() - cpu, "host_bytes": peak}
