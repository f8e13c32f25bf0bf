"""A list that a server's processes on one node share, so that each thing is said once.

It is a file with no name, in the first process that loads the plugin. Its descendants open it through /proc. So it
needs no room on any disk, and nothing is left behind when a server is killed.
"""

import fcntl
import os
import threading
from contextlib import suppress

from dgprecompile.host.processes import nameless_file

_VARIABLE = "DGPRECOMPILE_ONCE"

_file: int | None = None
_lock = threading.Lock()  # a file's lock does not keep out this process's own threads


def join() -> None:
    """Open the list of an ancestor process, or else start one."""
    global _file
    path, _, identity = os.environ.get(_VARIABLE, "").partition(" ")
    with suppress(OSError):
        if _file is None and _identity(path) == identity:  # or else the process id is someone else's by now
            _file = os.open(path, os.O_RDWR)
    with suppress(OSError):
        if _file is None:
            _file = nameless_file()
            path = f"/proc/{os.getpid()}/fd/{_file}"
            os.environ[_VARIABLE] = f"{path} {_identity(path)}"


def _identity(path: str) -> str:
    found = os.stat(path)
    return f"{found.st_dev}:{found.st_ino}"


def _read(file: int) -> bytes:
    return os.pread(file, os.fstat(file).st_size, 0)


def claim(topic: str, name: str = "") -> bool:
    """Add an item to the list, and return whether it is new on this node. With no list, every item is."""
    line = os.fsencode(f"\n{topic}: {name};")
    if _file is not None:
        with _lock, suppress(OSError):
            fcntl.lockf(_file, fcntl.LOCK_EX)
            try:
                if line in (lines := _read(_file)):
                    return False
                os.pwrite(_file, line, len(lines))
            finally:
                fcntl.lockf(_file, fcntl.LOCK_UN)
    return True
