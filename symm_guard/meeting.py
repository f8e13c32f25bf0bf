"""The first rank on each node works, and every rank waits for all nodes: on the CPU, through the store.

No collective is called. Even a gloo barrier allocates on the GPU, inside whatever pool is active.
"""

import os
import re
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, overload

from symm_guard import ranks
from symm_guard.errors import PeerError
from symm_guard.liveness import Watch

T = TypeVar("T")

_BEAT_SECONDS = 0.25
_LINGER_SECONDS = 3


class NodeJob:
    """Starts `work` on the first rank of each node, in a thread unless `background` is false.

    Every rank of the default process group makes a NodeJob, in the same order, and calls `wait`.
    `local_rank` overrides how the first rank is found. With no process group, each process runs `work`
    in turn under a file lock, so `work` should look first whether anything is left to do.
    """

    def __init__(
        self,
        work: Callable[[], object],
        *,
        name: str = "job",
        local_rank: int | None = None,
        timeout: float = 1800,
        silence: float = 120,
        background: bool = True,
        lock_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self.worked = False  # whether `work` ran to its end on this rank
        self._work, self._local_rank, self._timeout = work, local_rank, timeout
        plain = re.sub(r"\W", "_", name)
        self._lock_file = lock_file or os.path.join(tempfile.gettempdir(), f"symm_guard-{os.getuid()}-{plain}.lock")
        self._error: BaseException | None = None
        self._over = threading.Event()
        self._watcher: threading.Thread | None = None
        self._world = ranks.join(name)
        if self._world is not None:
            watch = Watch(self._world, silence)
            with ranks.store_errors():
                ranks.announce_host(self._world)
                watch.beat()
            self._watcher = threading.Thread(target=self._watch, args=(watch,), name="symm_guard-watch", daemon=True)
            self._watcher.start()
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
        when a rank dies or the time-out, which starts now, runs out.
        """
        deadline = time.monotonic() + self._timeout
        try:
            if self._worker is None:
                self._lead()
            self._await("ready", deadline)
            result = then()
            self._arrive("done")
            self._await("done", deadline)
            return result
        except BaseException as error:
            self._announce(error)
            raise
        finally:
            self._leave()

    def _lead(self) -> None:
        try:
            if self._world is None:
                self._work_under_lock()
            elif self._is_first(self._world):
                self._work()
                self.worked = True
            self._arrive("ready")
        except BaseException as error:
            self._error = error
            self._announce(error)

    def _is_first(self, world: ranks.World) -> bool:
        if self._local_rank is not None:
            return self._local_rank == 0
        first = ranks.first_by_torchrun()
        with ranks.store_errors():
            return ranks.first_by_host(world, self._timeout) if first is None else first

    def _work_under_lock(self) -> None:
        from filelock import FileLock, Timeout

        lock = FileLock(self._lock_file)
        try:
            lock.acquire(self._timeout, poll_interval=0.01)
        except Timeout:
            raise PeerError(f"another process has held {self._lock_file} for over {self._timeout:g} s.") from None
        try:
            self._work()
            self.worked = True
        finally:
            lock.release()

    def _arrive(self, stage: str) -> None:
        if self._world is not None:
            with ranks.store_errors():
                self._world.store.set(f"{stage}/{self._world.rank}", "")
                if self._world.store.add(f"count/{stage}", 1) == self._world.size:
                    self._world.store.set(stage, "")

    def _reached(self, stage: str) -> bool:
        if self._world is None:
            return self.worked
        with ranks.store_errors():
            if self._world.store.check([stage]):
                return True
            failure = self._world.store.get("failed").decode() if self._world.store.check(["failed"]) else None
        if failure is not None:
            raise self._error or PeerError(failure)
        return False

    def _await(self, stage: str, deadline: float) -> None:
        pause = 0.0005
        while not self._reached(stage):
            if self._error is not None:
                raise self._error
            if time.monotonic() > deadline:
                raise PeerError(
                    f"gave up after {self._timeout:g} s of waiting for {self._late(stage)}. "
                    "Raise the time-out if the work needs longer."
                )
            time.sleep(pause)
            pause = min(pause * 1.2, 0.05)

    def _late(self, stage: str) -> str:
        if self._world is None:
            return "this process's work"
        with ranks.store_errors():
            late = [rank for rank in range(self._world.size) if not self._world.store.check([f"{stage}/{rank}"])]
        return f"rank {', '.join(map(str, late[:16]))}"

    def _announce(self, cause: BaseException | str) -> None:
        """The first failure is the one that every rank reports."""
        if self._world is not None:
            own = f"rank {self._world.rank} failed: {type(cause).__name__}: {cause}"
            with suppress(RuntimeError):
                self._world.store.compare_set("failed", "", cause if isinstance(cause, str) else own[:4000])

    def _watch(self, watch: Watch) -> None:
        with suppress(RuntimeError):  # a store that is gone shows in `wait`
            while not self._over.wait(_BEAT_SECONDS):
                watch.beat()
                if lost := watch.lost_neighbour():
                    self._announce(lost)

    def _leave(self) -> None:
        self._over.set()
        if self._world is None or self._watcher is None:
            return
        self._watcher.join(_LINGER_SECONDS)
        # Rank 0 usually hosts the store, and must not take it away before the others have read the outcome.
        with suppress(RuntimeError):
            self._arrive("left")
            deadline = time.monotonic() + _LINGER_SECONDS
            while self._world.rank == 0 and not self._world.store.check(["left"]) and time.monotonic() < deadline:
                time.sleep(0.001)


def run_once_per_node(
    work: Callable[[], object],
    *,
    name: str = "job",
    local_rank: int | None = None,
    timeout: float = 1800,
    lock_file: str | os.PathLike[str] | None = None,
) -> bool:
    """Run `work` in the calling thread of each node's first rank, and wait for all nodes. True where it ran."""
    job = NodeJob(work, name=name, local_rank=local_rank, timeout=timeout, background=False, lock_file=lock_file)
    job.wait()
    return job.worked
