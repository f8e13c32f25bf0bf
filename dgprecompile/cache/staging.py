"""Staging folders, which hold files on their way into a cache, and show that a running process is changing it."""

import fcntl
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dgprecompile.cache.artifacts import OURS
from dgprecompile.cache.files import list_folder, make_folder, new_file

PRUNING = ".prune"  # ends the name of a folder whose owner is removing kernels

# Another host's locks and processes may be invisible here, so its staging counts as in use for this long.
_STALE_SECONDS = 24 * 3600
_STARTING_SECONDS = 60


def folder_in(root: Path) -> Path:
    return root / OURS / "staging"


@contextmanager
def claimed(root: Path, pruning: bool) -> Iterator[Path]:
    """A new staging folder in a JIT's cache, which is removed afterwards. A writer first waits for any pruner."""
    folder = folder_in(root) / (uuid.uuid4().hex + PRUNING * pruning)
    with ExitStack() as undo:
        undo.callback(shutil.rmtree, folder, ignore_errors=True)
        with new_file(make_folder(folder, root) / "owner"):
            owner = undo.enter_context((folder / "owner").open("rb+", buffering=0))
        with suppress(*[OSError] * pruning):  # a full disk is when a prune is needed most
            _claim(owner)
        if not pruning:
            _wait_for_pruners(root)
        yield folder


def _claim(owner: BinaryIO) -> None:
    """Lock the owner file, then name this process in it. Nobody tries an empty file's lock, so this never waits."""
    import psutil

    with suppress(OSError):
        fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
    started = psutil.Process().create_time()
    record = {"host": os.uname().nodename, "pid": os.getpid(), "started": started, "pid_space": _pid_space()}
    owner.write(json.dumps(record).encode())


def _pid_space() -> str:
    return os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]


def _age(staging: Path) -> float | None:
    try:
        return time.time() - staging.stat().st_mtime
    except OSError:
        return None


def in_use(staging: Path) -> bool:
    """Whether a running process may own this staging folder."""
    import psutil

    if (age := _age(staging)) is None:
        return False
    try:
        with (staging / "owner").open("rb") as stream:
            owner = json.load(stream)
            elsewhere = owner["host"] != os.uname().nodename
            try:
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            except OSError:  # no locks here, so go by the process, unless it is another container's
                elsewhere |= owner["pid_space"] != _pid_space()
        if elsewhere:
            return age < _STALE_SECONDS
        process = psutil.Process(owner["pid"])
        return bool(abs(process.create_time() - owner["started"]) < 2 and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except (OSError, ValueError, KeyError, TypeError, psutil.Error):
        return age < _STARTING_SECONDS


def _wait_for_pruners(root: Path) -> None:
    """Wait for any running prune. Each side makes its folder before it looks for the other's, so one sees the other."""
    deadline = time.monotonic() + _STARTING_SECONDS
    for folder in (folder_in(root) / name for name in list_folder(folder_in(root)) if name.endswith(PRUNING)):
        while in_use(folder) and (_age(folder) or 0) < _STARTING_SECONDS and time.monotonic() < deadline:
            time.sleep(0.01)
