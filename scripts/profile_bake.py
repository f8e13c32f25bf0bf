"""Shows how many cores each program keeps busy in each second of a cold bake: python -m scripts.profile_bake

Run it on a machine that is otherwise idle. `other` is whatever ended between two samples, and the sampling itself.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress

import psutil

from scripts import workload

_COLUMNS = ("python", "cicc", "ptxas", "other", "idle")


def _sample(bake: psutil.Process, used: dict[int, float]) -> dict[str, float]:
    """The CPU-seconds of each program since the last sample."""
    seconds: dict[str, float] = defaultdict(float)
    for process in (bake, *bake.children(recursive=True)):
        with suppress(psutil.Error):
            name, total = process.name().rstrip("0123456789."), sum(process.cpu_times()[:2])
            seconds[name] += total - used.get(process.pid, 0)
            used[process.pid] = total
    return seconds


def main() -> None:
    cores, used = os.cpu_count() or 1, dict[int, float]()
    seconds: defaultdict[int, Counter[str]] = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as cache:
        options = [*workload.OPTIONS, "--engine=sglang", "--gpu=h200", f"--cache-dir={cache}"]
        hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        started = last = time.monotonic()
        idle = psutil.cpu_times().idle
        bake = psutil.Popen([sys.executable, "-m", "dgprecompile", *options], env=hidden, stdout=subprocess.DEVNULL)
        while bake.poll() is None:
            row = seconds[int(time.monotonic() - started)]
            time.sleep(0.1 - (time.monotonic() - started) % 0.1)
            row.update(_sample(bake, used))
            (before, last), (idle_before, idle) = (last, time.monotonic()), (idle, psutil.cpu_times().idle)
            row.update({"all": cores * (last - before), "idle": idle - idle_before})
    if bake.returncode != 0:
        raise SystemExit(f"the bake ended with status {bake.returncode}")
    print(f"| second | {' | '.join(_COLUMNS)} |\n|{'--:|' * (len(_COLUMNS) + 1)}")
    for label, row in [*seconds.items(), (f"all {last - started:.1f}", sum(seconds.values(), Counter()))]:
        row["other"] = max(0, row["all"] - sum(row[name] for name in _COLUMNS))
        print(f"| {label} | {' | '.join(f'{row[name]:.1f}' for name in _COLUMNS)} |")


if __name__ == "__main__":
    main()
