"""Lets processes that have no group take turns, under a file lock that the system frees when its holder dies."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from symm_guard.errors import PeerError

log = logging.getLogger(__name__)


@contextmanager
def turn(file: Path, timeout: float) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock = FileLock(file, timeout, poll_interval=0.01, fallback_to_soft=False, preserve_lock_file=True)
    with ExitStack() as held:
        try:
            held.enter_context(lock)
        except Timeout:
            holder = file.read_text(errors="replace")[:200] or "another process"
            raise PeerError(
                f"{holder} has held {file} for over {timeout:g} s. Stop it if it is stuck, or raise the time-out."
            ) from None
        except OSError as error:
            log.warning("%s cannot be locked (%s), so processes may work at the same time", file, error.strerror)
        else:
            with suppress(OSError):
                file.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        yield
