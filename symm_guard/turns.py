"""Lets processes that have no group take turns, under a file lock that the system frees when its holder dies."""

import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from symm_guard.errors import PeerError

log = logging.getLogger(__name__)

_NOTE = b"symm_guard: "


@contextmanager
def turn(file: Path, timeout: float) -> Iterator[None]:
    file.parent.mkdir(parents=True, exist_ok=True)
    lock = os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    try:
        _take(lock, file, timeout)
        with suppress(OSError):
            if os.pread(lock, len(_NOTE), 0) in (b"", _NOTE):  # any other contents are the user's
                os.ftruncate(lock, 0)
                os.write(lock, _NOTE + os.fsencode(f"process {os.getpid()} on {socket.gethostname()}"))
        yield
    finally:
        with suppress(OSError):  # closing is not enough: a forked child may have a copy
            fcntl.flock(lock, fcntl.LOCK_UN)
        os.close(lock)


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
    note = os.pread(lock, 200, 0)
    holder = note.removeprefix(_NOTE).decode(errors="replace") if note.startswith(_NOTE) else "another process"
    raise PeerError(f"{holder} has held {file} for over {timeout:g} s. Stop it if it is stuck, or raise the time-out.")
