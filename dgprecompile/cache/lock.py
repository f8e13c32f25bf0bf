"""Lets bakes on one node take turns. It only saves work: the cache is whole without it."""

import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dgprecompile.cache.files import explained, make_folder
from dgprecompile.cache.store import Cache
from dgprecompile.core.variables import Variables

log = logging.getLogger(__name__)

# Well under the launch hook's time-out, so that a server still has time to bake for itself.
_TIMEOUT_SECONDS = 600


@contextmanager
def bake_lock(cache: Cache) -> Iterator[None]:
    """Plain flock, which the system frees when its holder dies. A marker file would outlive a killed bake."""
    timeout = Variables(os.environ).number("DGPRECOMPILE_LOCK_TIMEOUT", _TIMEOUT_SECONDS)
    with explained(cache.root):
        make_folder(cache.ours)
    with ExitStack() as held:
        try:
            lock = os.open(cache.ours / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            held.callback(os.close, lock)
            if _take(lock, timeout, cache.root):
                held.callback(_release, lock)
                os.ftruncate(lock, 0)
                os.write(lock, os.fsencode(f"process {os.getpid()} on {socket.gethostname()}"))
                os.fchmod(lock, 0o666)  # any user's bake takes its turn
        except OSError as error:
            log.debug("the lock in %s does not fully work: %s", cache.root, error)
        yield


def _take(lock: int, timeout: float, root: Path) -> bool:
    deadline, named = time.monotonic() + timeout, None
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        holder = os.pread(lock, 200, 0).decode(errors="replace").strip() or named or "unnamed"
        if time.monotonic() >= deadline:
            log.warning(
                "another bake (%s) still holds the lock of %s after %d s, so this one goes on beside it. "
                "Stop it if it is stuck, or raise DGPRECOMPILE_LOCK_TIMEOUT.",
                *(holder, root, timeout),
            )
            return False
        if holder != named:
            log.info("waiting for another bake into %s (%s)", root, named := holder)
        time.sleep(0.05)


def _release(lock: int) -> None:
    with suppress(OSError):
        os.ftruncate(lock, 0)
    with suppress(OSError):  # closing is not enough: a forked child may have a copy
        fcntl.flock(lock, fcntl.LOCK_UN)
