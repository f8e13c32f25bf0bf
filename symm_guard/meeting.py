"""The first rank on each node works, and every rank waits for all nodes: on the CPU, through the store.

No collective is called. Even a gloo barrier allocates on the GPU, inside whatever pool is active.
"""

import math
import os
import re
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, overload

from symm_guard import ranks
from symm_guard.rendezvous import Rendezvous
from symm_guard.turns import turn

T = TypeVar("T")


class NodeJob(Rendezvous):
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
        super().__init__(name, timeout, silence, math.inf if arrival is None else arrival, group)
        self.worked = False  # whether `work` ran to its end on this rank
        self._work, self._local_rank = work, local_rank
        plain = re.sub(r"\W", "_", name)
        self._lock_file = Path(tempfile.gettempdir(), f"symm_guard-{os.getuid()}-{plain}.lock")
        self._wait_error: BaseException | None = None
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
        self._start_clock()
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

    def _reached(self, stage: str) -> bool:
        return self.worked if self._world is None else super()._reached(stage)

    def _late(self, stage: str) -> str:
        # Until the leaders are chosen, the others are only waiting for the ranks that have not come.
        return super()._late(stage if self._world is None or self._world.store.has("chosen") else "chosen")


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
