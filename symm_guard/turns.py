"""Lets processes that have no group take turns, under a file lock that the system frees when its holder dies."""

import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from symm_guard.errors import PeerError
from symm_guard.forks import kept_from_forks, no_forks

log = logging.getLogger(__name__)


@contextmanager
def turn(file: Path, timeout: float) -> Iterator[None]:
    with ExitStack() as held:
        with no_forks:
            lock = os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
            held.callback(os.close, lock)
            held.enter_context(kept_from_forks(lambda: [lock]))
        held.callback(_release, lock)
        _take(lock, file, timeout)
        with suppress(OSError):
            os.ftruncate(lock, 0)
            os.write(lock, os.fsencode(f"process {os.getpid()} on {socket.gethostname()}"))
        yield


def _release(lock: int) -> None:
    with suppress(OSError):  # closing is not enough: a fork that C code made has a copy
        fcntl.flock(lock, fcntl.LOCK_UN)


def _take(lock: int, file: Path, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                break
            time.sleep(0.01)
        except OSError as error:
            log.warning("%s cannot be locked (%s), so processes may work at the same time", file, error.strerror)
            return
    holder = os.pread(lock, 200, 0).decode(errors="replace") or "another process"
    raise PeerError(f"{holder} has held {file} for over {timeout:g} s. Stop it if it is stuck, or raise the time-out.")
