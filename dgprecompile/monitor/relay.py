"""Turns the journal into lines on the server's stderr, events and counts, and removes the monitor's folder at the end.

It is a process of its own, which lasts until the last of the server's has ended. It needs only the standard library.
"""

import fcntl
import json
import os
import shutil
import sys
import time
from collections import Counter
from contextlib import suppress

from dgprecompile.core import events
from dgprecompile.monitor import journal
from dgprecompile.monitor.family import Family
from dgprecompile.monitor.journal import Message
from dgprecompile.monitor.start_up import StartUp

_POLL_SECONDS = 0.2


def counts_file() -> str:
    """It holds the number of each JIT's compiles since the server was ready."""
    return f"{journal.path()}.counts"


def _say(*lines: str) -> None:
    with suppress(OSError):
        os.write(2, "".join(f"dgprecompile: {line}\n" for line in lines).encode(errors="replace"))


def _title(message: Message) -> str:
    return str(message["kernel"]) if message["jit"] == "deep_gemm" else "{jit}'s {kernel}".format(**message)


class Relay:
    """With `names_all`, it names each compile as it begins. Otherwise it names only those after the start."""

    def __init__(self, names_all: bool) -> None:
        self._names_all, self._start = names_all, StartUp()
        self._late, self._seen = Counter[str](), set[tuple[object, ...]]()

    def hear(self, message: Message) -> None:
        self.tick(message["time"])
        self._start.hear(message)
        kind = message["kind"]
        if kind == "say" and self._is_new(kind, message["text"]):
            _say(message["text"])
        elif kind in ("compiling", "compiled", "refused") and self._is_new(kind, message["jit"], message["key"]):
            if kind == "refused":
                _say(f"refused to compile {_title(message)}, which is not in the cache")
            elif self._names_all and self._is_new("named", message["jit"], message["key"]):
                _say(f"compiling {_title(message)}, which is not in the cache")
            if kind != "compiling":
                self._miss(message)

    def tick(self, now: float) -> None:
        if self._start.has_just_ended(now):
            journal.send("ready")
            parts, advice = self._start.parts(), self._start.advice()
            events.emit("start", seconds=self._start.seconds, parts=parts, advice=advice)
            rows = (f"  {seconds:7.1f} s  {part}" for part, seconds in parts.items())
            _say(f"ready in {self._start.seconds:.1f} s on this node:", *rows, *advice)

    def _is_new(self, *what: object) -> bool:
        """Whether this is the first of the ranks to report it."""
        is_new = what not in self._seen
        self._seen.add(what)
        return is_new

    def _miss(self, message: Message) -> None:
        is_refused, is_late = message["kind"] == "refused", self._start.is_over_for(message["pid"])
        seconds = round(message["time"] - message["began"], 3)
        details = {"jit": message["jit"], "kernel": message["kernel"], "source": message.get("source", "monitor")}
        events.emit("miss", **details, seconds=seconds, after_start=is_late, refused=is_refused, pid=message["pid"])
        if is_late and not is_refused:
            if not self._names_all:
                _say(f"compiled {_title(message)} after start-up, in {seconds:.1f} s, since it was not in the cache")
            self._late[message["jit"]] += 1
            with open(partial := f"{counts_file()}.new", "w") as stream:
                json.dump(self._late, stream)
            os.chmod(partial, 0o644)
            os.replace(partial, counts_file())


def main() -> None:
    """Usage: PID all|late. PID may be only a launcher, which puts the server in the background and exits."""
    launcher, names = sys.argv[1:]
    folder = os.path.dirname(journal.path())
    if path := os.environ.get("DGPRECOMPILE_EVENTS"):
        os.environ["DGPRECOMPILE_EVENTS"] = os.path.abspath(path)
    os.chdir("/")
    with suppress(OSError):  # keeps cleaners of temporary files away
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
    family, reader, relay, empty_rounds = Family(launcher, folder), journal.Reader(), Relay(names == "all"), 0
    # One round can miss a process that forks and exits while /proc is read.
    while empty_rounds < 3:
        time.sleep(0.03 if empty_rounds else _POLL_SECONDS)
        family.update()
        empty_rounds = 0 if family.members else empty_rounds + 1
        now = time.time()
        for message in reader.new():
            with suppress(LookupError, TypeError, OSError):  # the stand-ins for nvcc need this folder all the same
                relay.hear(message)
        relay.tick(now)
        if launcher not in family.members:  # only now, since a server's last words go to the stderr that it had
            family.follow_stderr()
    shutil.rmtree(folder, ignore_errors=True)
