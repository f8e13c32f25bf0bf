"""Follows a server's processes from outside."""

import os
from contextlib import suppress


def _read(pid: str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as stream:
            return stream.read()
    except OSError:
        return b""


def parent_of(pid: str) -> str | None:
    """A process's parent, or None if it is dead.

    A zombie counts as dead: its parent may be waiting for our copy of stderr to close.
    """
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    return fields[1].decode() if fields and fields[0] != b"Z" else None


class Family:
    """The launcher and all that it started. Each is noted as it appears, since a server may wipe its environment."""

    def __init__(self, launcher: str, folder: str) -> None:
        self.members = [launcher]
        self._mark = os.fsencode(f"={folder}/")
        self._strangers = {str(os.getpid())}
        self._seen_once: set[str] = set()

    def update(self) -> None:
        present = {name for name in os.listdir("/proc") if name.isdigit()}
        new = present - self._strangers - set(self.members)
        for pid in sorted(new, key=int):
            if parent_of(pid) in self.members or self._mark in _read(pid, "environ"):
                self.members.append(pid)
        # A process shows no environment in the middle of an exec, so each gets a second look.
        self._strangers = (self._strangers | (new & self._seen_once)) & present
        self._seen_once = new
        self.members = [pid for pid in self.members if parent_of(pid)]

    def follow_stderr(self) -> None:
        """Let go of a stderr that the server no longer has: whoever reads it is waiting for its end."""
        paths = [f"/proc/{pid}/fd/2" for pid in self.members]
        with suppress(OSError):  # one has just ended; the next round will see
            if paths and not any(os.path.samestat(os.stat(path), os.fstat(2)) for path in paths):
                for path in (os.devnull, paths[0]):  # a socket cannot be opened again
                    opened = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY)
                    os.dup2(opened, 2)
                    os.close(opened)
