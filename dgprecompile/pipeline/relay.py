"""Copies its input to stderr for as long as a process lives, then removes a folder: `relay.py PID FOLDER`.

It detaches itself, so that the server has no child that it did not start. It needs only the standard library.
"""

import fcntl
import os
import select
import shutil
import sys
from contextlib import suppress


def _alive(pid: str) -> bool:
    """A zombie is dead: its parent may be waiting for our copy of stderr to close."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return stat.read().rpartition(b")")[2].split()[0] != b"Z"
    except (OSError, IndexError):
        return False


def main() -> None:
    pid, folder = sys.argv[1:]
    if os.fork():
        return
    try:
        with suppress(OSError):  # keeps cleaners of temporary files away
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
        running = True
        while running:
            running = _alive(pid)
            while select.select([0], [], [], 0.2 if running else 0)[0]:
                lines = os.read(0, 1 << 16)
                with suppress(OSError):
                    os.write(2, lines)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
