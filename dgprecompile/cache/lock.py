"""Lets bakes on one node take turns. It only saves work: the cache is whole without it."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from dgprecompile.cache.files import explained, make_folder
from dgprecompile.cache.local import Cache
from dgprecompile.core.variables import Variables

log = logging.getLogger(__name__)

# Well under the launch hook's time-out, so that a server still has time to bake for itself.
_TIMEOUT_SECONDS = 600


@contextmanager
def bake_lock(cache: Cache) -> Iterator[None]:
    """Hold the cache's lock, or go on without it if it does not work or stays taken."""
    timeout = Variables(os.environ).number("DGPRECOMPILE_LOCK_TIMEOUT", _TIMEOUT_SECONDS)
    with explained(cache.root):
        file = make_folder(cache.ours, cache.root) / "lock"
    # Any user's bake takes its turn. A soft lock's file would outlive a killed bake.
    lock = FileLock(file, mode=0o666, fallback_to_soft=False, preserve_lock_file=True)
    with ExitStack() as held:
        try:
            if _take(lock, timeout, cache.root):
                held.callback(lock.release)
                file.write_text(f"process {os.getpid()} on {os.uname().nodename}")
                held.callback(_forget_holder, file)
        except OSError as error:
            log.debug("the lock in %s does not fully work: %s", cache.root, error)
        yield


def _take(lock: FileLock, timeout: float, root: Path) -> bool:
    deadline, named = time.monotonic() + timeout, None
    while True:
        with suppress(Timeout):
            return bool(lock.acquire(timeout=0.1))
        holder = Path(lock.lock_file).read_text(errors="replace")[:200].strip() or named or "unnamed"
        if time.monotonic() >= deadline:
            log.warning(
                "another bake (%s) still holds the lock of %s after %d s, so this one goes on beside it. "
                "Stop it if it is stuck, or raise DGPRECOMPILE_LOCK_TIMEOUT.",
                *(holder, root, timeout),
            )
            return False
        if holder != named:
            log.info("waiting for another bake into %s (%s)", root, named := holder)


def _forget_holder(file: Path) -> None:
    with suppress(OSError):
        os.truncate(file, 0)
