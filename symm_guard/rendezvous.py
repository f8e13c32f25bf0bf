"""Waits for other ranks through the store, and raises if one fails, dies or is late."""

import math
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from symm_guard import ranks
from symm_guard.connections import hosted_port, serving_sockets
from symm_guard.errors import PeerError
from symm_guard.forks import kept_from_forks
from symm_guard.liveness import Watch

_BEAT_SECONDS = 0.25
_LINGER_SECONDS = 3


class Rendezvous:
    """One rank's part in the next use of `name`. It sends heartbeats and watches its neighbours until it leaves."""

    def __init__(self, name: str, timeout: float, silence: float, arrival: float, group: Any) -> None:
        self._timeout, self._deadline = timeout, math.inf
        self._error: BaseException | None = None
        self._over = threading.Event()
        self._held = ExitStack()
        self._world = ranks.join(name, timeout, arrival, group)
        if self._world is not None:
            self._world.store.patience = min(timeout, silence)
            if (port := hosted_port()) is not None:  # or the others would not see this rank's death
                self._held.enter_context(kept_from_forks(lambda: serving_sockets(port)))
            watch = Watch(self._world, silence, arrival)
            ranks.announce_host(self._world)
            watch.beat()
            threading.Thread(target=self._watch, args=(watch,), name="symm_guard-watch", daemon=True).start()

    def _start_clock(self) -> None:
        self._deadline = time.monotonic() + self._timeout
        if self._world is not None:
            self._world.store.deadline = self._deadline

    def _arrive(self, stage: str) -> None:
        if self._world is not None:
            self._world.store.set(f"{stage}/{self._world.rank}")
            if self._world.store.add(f"count/{stage}", 1) == self._world.size:
                self._world.store.set(stage)

    def _reached(self, stage: str) -> bool:
        if self._world is None or self._world.store.has(stage):
            return True
        if (failure := self._world.store.get("failed")) is not None:
            raise self._error or PeerError(failure)
        return False

    def _await(self, stage: str) -> None:
        pause = 0.0005
        while not self._reached(stage):
            if self._error is not None:
                raise self._error
            if time.monotonic() > self._deadline:
                raise PeerError(
                    f"gave up after {self._timeout:g} s of waiting for {self._late(stage)}. "
                    "Raise the time-out if the work needs longer."
                )
            time.sleep(pause)
            pause = min(pause * 1.2, 0.05)

    def _late(self, stage: str) -> str:
        if self._world is None:
            return "this process's work"
        _, size, store = self._world
        late = [rank for rank in range(size) if not store.has(f"{stage}/{rank}")]
        return f"rank {', '.join(map(str, late[:16]))}"

    def _announce(self, cause: BaseException | str) -> None:
        """Tell the other ranks of a failure. The first is the one that every rank reports."""
        if self._world is not None:
            own = f"rank {self._world.rank} failed: {type(cause).__name__}: {cause}"
            with suppress(RuntimeError):
                self._world.store.set_once("failed", cause if isinstance(cause, str) else own[:4000])

    def _watch(self, watch: Watch) -> None:
        with suppress(RuntimeError):  # a store that is gone shows in `wait`
            while not self._over.wait(_BEAT_SECONDS):
                watch.beat()
                watch.find_host()
                if lost := watch.lost_neighbour() or watch.lost_before_coming():
                    self._announce(lost)

    def _leave(self) -> None:
        self._over.set()
        self._held.close()
        if self._world is None:
            return
        self._world.store.deadline = time.monotonic()  # the outcome is known, so nothing is worth a long wait
        # Rank 0 usually hosts the store, and must not take it away before the others have read the outcome.
        with suppress(RuntimeError):
            self._arrive("left")
            deadline = time.monotonic() + _LINGER_SECONDS
            while self._world.rank == 0 and not self._world.store.has("left") and time.monotonic() < deadline:
                time.sleep(0.001)
        self._world.store.close()
