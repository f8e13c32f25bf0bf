"""Keeps a server and the bake beside it from building the same thing.

Each side locks a byte of its own in one file, by the kernel's name, and then looks at the other side's. A server keeps
its lock while it waits, and a bake lets go, so the server comes first and neither can block the other for good. The
system frees the locks of a process that dies.
"""

import fcntl
import os
import struct
import threading
from collections import Counter
from pathlib import Path

from dgprecompile.core.fingerprint import digest

SERVER, BAKE = 0, 1
_FLOCK = struct.Struct("hhqqi4x")


class Turns:
    """One side's locks. A process may have only one of these for a file, since any close frees all its locks."""

    def __init__(self, file: Path, side: int) -> None:
        self._file, self._side = os.open(file, os.O_RDWR | os.O_CREAT, 0o600), side
        self._held, self._lock = Counter[int](), threading.Lock()

    def announce(self, jit: str, name: str) -> None:
        self._change(_place(jit, name) + self._side, 1)

    def release(self, jit: str, name: str) -> None:
        self._change(_place(jit, name) + self._side, -1)

    def is_contested(self, jit: str, name: str) -> bool:
        """Whether the other side has announced this kernel."""
        asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, _place(jit, name) + 1 - self._side, 1, 0)
        return bool(_FLOCK.unpack(fcntl.fcntl(self._file, fcntl.F_GETLK, asked))[0] != fcntl.F_UNLCK)

    def take(self, jit: str, name: str) -> bool:
        """Announce a kernel, unless the other side has."""
        self.announce(jit, name)
        if is_contested := self.is_contested(jit, name):
            self.release(jit, name)
        return not is_contested

    def _change(self, place: int, step: int) -> None:
        with self._lock:
            self._held[place] += step
            fcntl.lockf(self._file, fcntl.LOCK_SH if self._held[place] > 0 else fcntl.LOCK_UN, 1, place)


def _place(jit: str, name: str) -> int:
    return 2 * int(digest([jit, name])[:12], 16)
