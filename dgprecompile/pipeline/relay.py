"""Copies its input to a server's stderr while the server lives, then removes a folder: `relay.py PID FOLDER`.

PID may be only a launcher, which puts the server in the background and exits. The relay detaches itself, so that
the server has no child that it did not start. It needs only the standard library.
"""

import fcntl
import os
import re
import runpy
import select
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress

_POLL_SECONDS = 0.2
_MISS = re.compile(rb"dgprecompile: (compiling|refused to compile) (.*), which is not in the cache")


def _read(pid: str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as stream:
            return stream.read()
    except OSError:
        return b""


def _parent(pid: str) -> str | None:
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
            if _parent(pid) in self.members or self._mark in _read(pid, "environ"):
                self.members.append(pid)
        # A process shows no environment in the middle of an exec, so each gets a second look.
        self._strangers = (self._strangers | (new & self._seen_once)) & present
        self._seen_once = new
        self.members = [pid for pid in self.members if _parent(pid)]


def _follow_stderr(members: list[str]) -> None:
    """Let go of a stderr that the server no longer has: whoever reads it is waiting for its end."""
    paths = [f"/proc/{pid}/fd/2" for pid in members]
    with suppress(OSError):  # one has just ended; the next round will see
        if paths and not any(os.path.samestat(os.stat(path), os.fstat(2)) for path in paths):
            for path in (os.devnull, paths[0]):  # a socket cannot be opened again
                opened = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY)
                os.dup2(opened, 2)
                os.close(opened)


def _event_writer() -> Callable[..., None]:
    if not (path := os.environ.get("DGPRECOMPILE_EVENTS")):
        return lambda event, **details: None
    os.environ["DGPRECOMPILE_EVENTS"] = os.path.abspath(path)
    emit: Callable[..., None] = runpy.run_path(os.path.join(os.path.dirname(__file__), "../core/events.py"))["emit"]
    return emit


def main() -> None:
    launcher, folder = sys.argv[1:]
    emit = _event_writer()
    try:
        if launcher == "1":  # which would adopt a detached relay
            os.setsid()
        elif os.fork():
            return
    except OSError as error:
        sys.exit(error.errno)
    os.chdir("/")
    with suppress(OSError):  # keeps cleaners of temporary files away
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
    family, empty_rounds = Family(launcher, folder), 0
    # One round can miss a process that forks and exits while /proc is read.
    while empty_rounds < 3:
        family.update()
        empty_rounds = 0 if family.members else empty_rounds + 1
        if launcher not in family.members:
            _follow_stderr(family.members)
        while select.select([0], [], [], _POLL_SECONDS if family.members else 0.03)[0]:
            lines = os.read(0, 1 << 16)
            with suppress(OSError):
                os.write(2, lines)
            for verb, kernel in _MISS.findall(lines):
                emit("miss", kernel=kernel.decode(errors="replace"), source="monitor", refused=verb != b"compiling")
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
