"""Finds the cores and memory that affinity and container limits allow, and explains running out of them."""

import errno
import math
import os
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dgprecompile.core.errors import DgprecompileError, SetupError

BYTES_PER_JOB = 600 << 20
_BYTES_FOR_DISCOVERY = 1 << 30
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

# What Python, shells and compilers say when they cannot start a process or a thread.
_NO_PROCESS = re.compile(r"(?i)Resource temporarily unavailable|can't start new thread|cannot v?fork")


def default_jobs(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    cores = within_max_jobs(min(_quotas(cgroups, membership)))
    return max(1, min(cores, memory_for_jobs(cgroups, membership) // BYTES_PER_JOB))


def cores_beside_a_server(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """Idle cores are free at a low priority. A quota is not, since whoever spends it stops the whole container."""
    cores = len(os.sched_getaffinity(0))
    quota = min(_quotas(cgroups, membership))
    return within_max_jobs(cores if quota >= cores else max(1, (quota - 1) // 2))


def _quotas(cgroups: Path, membership: Path) -> Iterator[int]:
    """The cores that each limit allows."""
    yield len(os.sched_getaffinity(0))
    for folder in _cgroup_folders(cgroups, membership):
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and min(quota) > 0:
            yield math.ceil(quota[0] / quota[1])


def within_max_jobs(jobs: int) -> int:
    """`jobs`, or MAX_JOBS if that is fewer. As in torch and FlashInfer, a value that is no count sets no limit."""
    most = os.environ.get("MAX_JOBS", "").strip()
    return min(jobs, int(most) or jobs) if most.isdecimal() else jobs


def memory_for_jobs(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The bytes that compilers may still take, which leaves a GiB for the rest. Below zero, less than that is free."""
    import psutil

    memory: int = psutil.virtual_memory().available
    for folder in _cgroup_folders(cgroups, membership):
        # Past memory.high nothing is killed, but everything crawls.
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if limit := _numbers(folder / name):
                memory = min(memory, limit[0] - _unreclaimable(folder))
    return memory - _BYTES_FOR_DISCOVERY


@contextmanager
def shortages_explained() -> Iterator[None]:
    """Turn an error that comes of a limit on memory, processes, files or disk into one that names the limit."""
    try:
        yield
    except (DgprecompileError, OSError, RuntimeError, MemoryError) as error:
        code = getattr(error, "errno", None)
        if isinstance(error, MemoryError) or code == errno.ENOMEM:
            raise SetupError(
                f"ran out of memory (ulimit -v is {_limit(resource.RLIMIT_AS, 1024)}). Raise that or the container's "
                "limit, or ask for less at once: fewer --jobs, or smaller archives and recordings."
            ) from None
        if _NO_PROCESS.search(str(error)):
            raise out_of_processes() from None
        if code == errno.EMFILE:
            limit = _limit(resource.RLIMIT_NOFILE)
            raise SetupError(f"cannot open another file (ulimit -n is {limit}). Raise that, or lower --jobs.") from None
        if isinstance(error, OSError) and code in (errno.ENOSPC, errno.EDQUOT):
            place = error.filename or "a file"
            raise SetupError(f"cannot write to {place}: {error.strerror}. Free some room, or set TMPDIR.") from None
        raise


def out_of_processes() -> SetupError:
    return SetupError(
        f"cannot start another process or thread (ulimit -u is {_limit(resource.RLIMIT_NPROC)}). "
        "Raise that or the container's pids limit, or lower --jobs. Finished kernels are kept."
    )


def _limit(kind: int, unit: int = 1) -> str:
    soft = resource.getrlimit(kind)[0]
    return "unlimited" if soft == resource.RLIM_INFINITY else str(soft // unit)


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _numbers(file: Path) -> list[int]:
    """The numbers in a cgroup file; none if it is missing or says `max`."""
    try:
        return [int(word) for word in _read(file).split()]
    except ValueError:
        return []


def _unreclaimable(folder: Path) -> int:
    """The cgroup's memory usage less its page cache, which a model's weights fill and Linux can reclaim."""
    stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines() if len(line.split()) == 2)
    # Version 1 has `shmem` too, as a part of `total_shmem`.
    names = ("total_rss", "total_shmem") if "total_rss" in stats else ("anon", "shmem")
    return sum(int(stats.get(name, 0)) for name in names)


def _cgroup_folders(root: Path, membership: Path) -> Iterator[Path]:
    """This process's groups and their ancestors, in both versions of cgroups: any of them can set a limit."""
    yield root
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or {"cpu", "memory"} & set(controllers.split(",")):
            group = Path(path.lstrip("/"))
            yield from (root / controllers / part for part in (group, *group.parents))
