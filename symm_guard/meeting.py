"""The first rank on each node works, and every rank waits for all nodes: on the CPU, through the store.

No collective is called. Even a gloo barrier allocates on the GPU, inside whatever pool is active.
"""

import math
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar, overload

from symm_guard import ranks
from symm_guard.connections import hosted_port, serving_sockets
from symm_guard.errors import PeerError
from symm_guard.forks import kept_from_forks
from symm_guard.liveness import Watch
from symm_guard.turns import turn

T = TypeVar("T")

_BEAT_SECONDS = 0.25
_LINGER_SECONDS = 3


class NodeJob:
    """Starts `work` on the first rank of each node, in a thread unless `background` is false.

    Every rank of `group`, or else of the default process group, makes a NodeJob, in the same order, and calls `wait`.
    `local_rank` overrides how the first rank is found; on a node where none is 0, the lowest rank works.
    With no process group, each process runs `work` in turn under a file lock, so `work` should look first
    whether anything is left to do. With `arrival`, a rank that has not made its NodeJob that many seconds
    after this one fails the job, long before the time-out.
    """

    def __init__(
        self,
        work: Callable[[], object],
        *,
        name: str = "job",
        local_rank: int | None = None,
        timeout: float = 1800,
        silence: float = 120,
        arrival: float | None = None,
        background: bool = True,
        group: Any = None,
    ) -> None:
        self.worked = False  # whether `work` ran to its end on this rank
        self._work, self._local_rank, self._timeout = work, local_rank, timeout
        plain = re.sub(r"\W", "_", name)
        self._lock_file = Path(tempfile.gettempdir(), f"symm_guard-{os.getuid()}-{plain}.lock")
        self._error: BaseException | None = None
        self._wait_error: BaseException | None = None
        self._deadline = math.inf
        self._over = threading.Event()
        self._held = ExitStack()
        arrival = math.inf if arrival is None else arrival
        self._world = ranks.join(name, timeout, arrival, group)
        if self._world is not None:
            self._world.store.patience = min(timeout, silence)
            if (port := hosted_port()) is not None:  # or the others would not see this rank's death
                self._held.enter_context(kept_from_forks(lambda: serving_sockets(port)))
            watch = Watch(self._world, silence, arrival)
            ranks.announce_host(self._world)
            watch.beat()
            threading.Thread(target=self._watch, args=(watch,), name="symm_guard-watch", daemon=True).start()
        self._worker = threading.Thread(target=self._lead, name="symm_guard-work", daemon=True) if background else None
        if self._worker:
            self._worker.start()

    @overload
    def wait(self) -> None: ...
    @overload
    def wait(self, then: Callable[[], T]) -> T: ...
    def wait(self, then: Callable[[], Any] = lambda: None) -> Any:
        """Wait for every node's work, run `then` on this rank, and wait until every rank has run its own.

        The rank on which something failed raises that error. All others raise PeerError, as they do
        when a rank dies or the time-out, which starts now, runs out. A second call waits for nobody: it
        raises the same error, or runs its own `then`.
        """
        if self._wait_error is not None:
            raise self._wait_error
        if self._over.is_set():
            return then()
        self._deadline = time.monotonic() + self._timeout
        if self._world is not None:
            self._world.store.deadline = self._deadline
        try:
            if self._worker is None:
                self._lead()
            self._await("ready")
            result = then()
            self._arrive("done")
            self._await("done")
            return result
        except BaseException as error:
            self._wait_error = error
            self._announce(error)
            raise
        finally:
            self._leave()

    def cancel(self, cause: BaseException) -> None:
        """Give up, in place of `wait`, on a rank that cannot go on. The others raise PeerError, with this cause."""
        if not self._over.is_set():
            self._wait_error = cause
            self._announce(cause)
            self._leave()

    def _lead(self) -> None:
        try:
            if self._world is None:
                with turn(self._lock_file, self._timeout):
                    self._work()
                self.worked = True
            elif self._is_first(self._world):
                self._work()
                self.worked = True
            self._arrive("ready")
        except BaseException as error:
            self._error = error
            self._announce(error)

    def _is_first(self, world: ranks.World) -> bool:
        first = ranks.first_by_torchrun() if self._local_rank is None else self._local_rank == 0
        if first is None:
            first = ranks.first_by_host(world, self._timeout)
        leader = f"leader/{ranks.machine_id()}"
        if first:
            world.store.set(leader)
        self._arrive("chosen")
        if first or world.store.has(leader):
            return first
        # A group may hold only some of a node's ranks, and the work must be done there all the same.
        self._await("chosen")
        return not world.store.has(leader) and ranks.first_by_host(world, self._timeout)

    def _arrive(self, stage: str) -> None:
        if self._world is not None:
            self._world.store.set(f"{stage}/{self._world.rank}")
            if self._world.store.add(f"count/{stage}", 1) == self._world.size:
                self._world.store.set(stage)

    def _reached(self, stage: str) -> bool:
        if self._world is None:
            return self.worked
        if self._world.store.has(stage):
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
        stage = stage if store.has("chosen") else "chosen"  # the others are only waiting for these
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


def run_once_per_node(
    work: Callable[[], object],
    *,
    name: str = "job",
    local_rank: int | None = None,
    timeout: float = 1800,
    group: Any = None,
) -> bool:
    """Run `work` in the calling thread of each node's first rank, and wait for all nodes. True where it ran."""
    job = NodeJob(work, name=name, local_rank=local_rank, timeout=timeout, background=False, group=group)
    job.wait()
    return job.worked
