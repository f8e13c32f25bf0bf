"""Notices a rank's death. Each rank watches its two neighbours, so the cost does not grow with the job."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

from symm_guard.connections import hosted_port, most_connected
from symm_guard.ranks import World, host_id

_SECONDS_BETWEEN_COUNTS = 2


def _pid_space() -> str:
    with suppress(OSError):
        return f"{host_id()}/{os.readlink('/proc/self/ns/pid')}"
    return ""


def _running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:1] != [b"Z"]
    except (FileNotFoundError, ProcessLookupError):
        return False
    except OSError:
        return True


class Watch:
    """Detects a rank's death: on this host at once, and on another after `silence` seconds without a heartbeat."""

    def __init__(self, world: World, silence: float, arrival: float) -> None:
        self._world, self._silence, self._space = world, silence, _pid_space()
        self._arrival, self._started = arrival, time.monotonic()
        self._beats = 0
        self._heard: dict[int, tuple[int, float]] = {}
        self._port, self._counted, self._short = hosted_port(), time.monotonic(), 0
        self._host: str | None = None
        if self._port is not None:
            world.store.set("store's host", json.dumps([self._space, os.getpid()]))

    def beat(self) -> None:
        self._beats += 1
        self._world.store.set(f"beat/{self._world.rank}", json.dumps([self._beats, self._space, os.getpid()]))

    def find_host(self) -> None:
        """Watch the process that hosts the store, if it is on this machine, so that its death shows without a query."""
        store = self._world.store
        if self._host is None and (found := store.get("store's host")):
            self._host = found
            space, pid = json.loads(found)
            if space and space == self._space:
                store.host_died = lambda: not _running(pid)

    def lost_neighbour(self) -> str | None:
        rank, size, store = self._world
        for other in {(rank - 1) % size, (rank + 1) % size}:
            if (beat := store.get(f"beat/{other}")) is None:
                if time.monotonic() - self._started > self._arrival:
                    return f"rank {other} did not come within {self._arrival:g} s. Set every rank up alike."
                continue
            beats, space, pid = json.loads(beat)
            if space and space == self._space and not _running(pid):
                return f"rank {other} died"
            if self._heard.get(other, (None,))[0] != beats:
                self._heard[other] = beats, time.monotonic()
            elif time.monotonic() - self._heard[other][1] > self._silence:
                return f"rank {other} has been silent for {self._silence:g} s, and is taken to be dead"
        return None

    def lost_before_coming(self) -> str | None:
        """A message if a rank died before its first call. One that is only late keeps its connection to the store."""
        if self._port is None or time.monotonic() - self._counted < _SECONDS_BETWEEN_COUNTS:
            return None
        _, size, store = self._world
        absent = [rank for rank in range(size) if not store.has(f"beat/{rank}")]
        if not absent:
            self._port = None
            return None
        connected, self._counted = most_connected(self._port), time.monotonic()
        # The system's table can skip a line while it changes, so one short count is not enough.
        self._short = self._short + 1 if connected is not None and connected < size else 0
        if self._short < 3:
            return None
        return f"rank {' or '.join(map(str, absent[:16]))} died before it made this call"
