"""Notices a rank's death. Each rank watches its two neighbours, so the cost does not grow with the job."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

from symm_guard.ranks import World, host_id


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
    """A death on this host shows at once; on another, after `silence` seconds without a beat."""

    def __init__(self, world: World, silence: float) -> None:
        self._world, self._silence, self._space = world, silence, _pid_space()
        self._beats = 0
        self._heard: dict[int, tuple[int, float]] = {}

    def beat(self) -> None:
        self._beats += 1
        self._world.store.set(f"beat/{self._world.rank}", json.dumps([self._beats, self._space, os.getpid()]))

    def lost_neighbour(self) -> str | None:
        rank, size, store = self._world
        for other in {(rank - 1) % size, (rank + 1) % size}:
            if not store.check([f"beat/{other}"]):
                continue  # it has not come yet
            beats, space, pid = json.loads(store.get(f"beat/{other}"))
            if space and space == self._space and not _running(pid):
                return f"rank {other} died"
            if self._heard.get(other, (None,))[0] != beats:
                self._heard[other] = beats, time.monotonic()
            elif time.monotonic() - self._heard[other][1] > self._silence:
                return f"rank {other} has been silent for {self._silence:g} s, and is taken to be dead"
        return None
