"""How many compilers this process may really run: affinity and container limits count."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

_BYTES_PER_JOB = 600 << 20
_BYTES_FOR_DISCOVERY = 1 << 30


def default_jobs(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    import psutil

    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().available
    for folder in _cgroup_folders(cgroups, membership):
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and min(quota) > 0:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
        if limit := _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes"):
            memory = min(memory, limit[0] - _unreclaimable(folder))
    return max(1, min(cores, (memory - _BYTES_FOR_DISCOVERY) // _BYTES_PER_JOB))


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _numbers(file: Path) -> list[int]:
    """Empty for a file that is missing or says `max`."""
    try:
        return [int(word) for word in _read(file).split()]
    except ValueError:
        return []


def _unreclaimable(folder: Path) -> int:
    """The group's usage less its file cache, which a model's weights fill and the kernel gives back."""
    stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines() if len(line.split()) == 2)
    return sum(int(stats.get(name, 0)) for name in ("anon", "shmem", "total_rss", "total_shmem"))


def _cgroup_folders(root: Path, membership: Path) -> Iterator[Path]:
    """This process's groups and their ancestors, in both versions of cgroups: any of them can set a limit."""
    yield root
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or {"cpu", "memory"} & set(controllers.split(",")):
            group = Path(path.lstrip("/"))
            yield from (root / controllers / part for part in (group, *group.parents))
