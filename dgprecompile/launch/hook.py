"""The launch hook: bakes what a plan lacks while the weights load, and then loads its kernels on every rank."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from threading import Thread
from typing import Any

import symm_guard
from dgprecompile.core import events
from dgprecompile.core.errors import BakeError, InputError
from dgprecompile.core.plan import Plan
from dgprecompile.host.gpu import current_gpu
from dgprecompile.launch import loader, report
from dgprecompile.launch.baking import complete_in_child
from dgprecompile.launch.loader import LoadResult
from dgprecompile.pipeline.folders import CacheDir
from dgprecompile.pipeline.options import store_of_server
from dgprecompile.pipeline.targets import BakeTarget, Inspection, group

log = logging.getLogger(__name__)

_MEETING = "dgprecompile"
_SECONDS_BETWEEN_CHECKS = 0.1


@contextmanager
def _as_bake_error() -> Iterator[None]:
    try:
        yield
    except symm_guard.PeerError as error:
        raise BakeError(f"DeepGEMM's kernels are not ready: {error}") from error


def _settle(outcome: Future[Any], work: Callable[[], object]) -> None:
    try:
        outcome.set_result(work())
    except Exception as error:
        outcome.set_exception(error)


def decline(cause: BaseException, group: Any = None) -> None:
    """Tell the other ranks that this one cannot make a `Launch`, so that they do not wait for it."""
    with suppress(Exception):  # `cause` is the error to report
        symm_guard.NodeJob(lambda: None, name=_MEETING, timeout=30, background=False, group=group).cancel(cause)


class Launch:
    """Starts baking what `plan` lacks, in the background, on the first rank of each node.

    Make one on every rank once its device is set, load the weights, then call `finish`.

    `cache_dir` defaults to DG_JIT_CACHE_DIR, else to the engine's folder; DeepGEMM is pointed at it.
    `memory_budget`, in bytes, defaults to the device's free memory less headroom. With `meet=False` this
    rank waits for no other, and only takes the node's lock: use it for a draft model, or a rank that rejoins
    alone. With `arrival`, a rank that has made no Launch that many seconds after this one is a failure.
    Where only some ranks serve, as in a trainer, `group` is their process group, and only they make a Launch.
    `remote` names a store to share kernels through, and defaults to DGPRECOMPILE_REMOTE.
    """

    def __init__(
        self,
        plan: Plan,
        cache_dir: CacheDir = None,
        *,
        memory_budget: int | None = None,
        meet: bool = True,
        timeout: float = 1800,
        arrival: float | None = None,
        remote: str | os.PathLike[str] | None = None,
        remote_read_only: bool = False,
        group: Any = None,
    ) -> None:
        try:
            if not isinstance(plan, Plan):
                raise InputError(f"found a {type(plan).__name__}; expected one plan from dgprecompile.plan().")
            self._gpu, self._cache = current_gpu(), loader.point_at(cache_dir, plan.engine)
            self._store = store_of_server(None if remote is None else str(remote), remote_read_only)
        except Exception as error:
            if meet:
                decline(error, group)
            raise
        import torch.distributed as dist

        self._plan, self._budget, self._timeout = plan, memory_budget, timeout
        self._pid, self._deadline, self._stopped = os.getpid(), math.inf, False
        self._progress = report.BakeProgress()
        self._baked: list[Inspection] | None = None
        self._compiled, self._bake_seconds = 0, 0.0
        self._result: LoadResult | None = None
        self._job: symm_guard.NodeJob | None = None
        self._alone: Future[None] = Future()
        # This asks nvcc for its version through a pipe, so it must be over before the server can go on and fork.
        # Its failure is raised inside the job, like all that can fail on one rank alone, and so reaches the others.
        self._targets: Future[list[BakeTarget]] = Future()
        _settle(self._targets, lambda: self._targets_of([plan]))
        if meet and dist.is_available() and dist.is_initialized() and dist.get_world_size(group) != 1:
            with _as_bake_error():
                self._job = symm_guard.NodeJob(
                    self._bake_plan, name=_MEETING, timeout=timeout, arrival=arrival, group=group
                )
        else:
            Thread(target=_settle, args=(self._alone, self._bake_plan), name="dgprecompile", daemon=True).start()

    def finish(self, more: Plan | None = None) -> LoadResult:
        """Wait for every node's bake, load the kernels on this rank, and wait until every rank has.

        Call it before the KV cache is sized and before any forward pass. `more` adds shapes that only the
        loaded model showed. A failure on any rank raises on all of them, and so does a wait of over `timeout` seconds.
        """
        if os.getpid() != self._pid:
            raise InputError("this Launch was made before a fork. Finish it in the process that made it.")
        if self._result is None:
            started = time.monotonic()
            self._deadline = started + self._timeout
            try:
                with _as_bake_error():
                    if self._job is None:
                        while not wait([self._alone], _SECONDS_BETWEEN_CHECKS).done:
                            self._check()
                        self._alone.result()
                        self._result = self._load(more, started)
                    else:
                        self._result = self._job.wait(lambda: self._load(more, started))
            except BaseException as error:
                self.cancel(error)  # the bake may still be running
                raise
            report.loaded(self._plan, self._result, self._bake_seconds, self._job is None or self._job.worked)
        return self._result

    def cancel(self, cause: BaseException) -> None:
        """Give up, in place of `finish`, on a rank that cannot go on.

        The bake stops, and `finish` raises on the others.
        """
        self._stopped = True
        if self._job is not None and os.getpid() == self._pid:
            self._job.cancel(cause)

    def _check(self) -> None:
        if time.monotonic() > self._deadline:
            raise BakeError(
                f"DeepGEMM's kernels are not ready: gave up after {self._timeout:g} s of waiting for the bake. "
                "Bake beforehand, or raise the time-out. Finished kernels are kept."
            )
        if self._stopped:
            raise BakeError("the bake was stopped")

    def _targets_of(self, plans: list[Plan]) -> list[BakeTarget]:
        for plan in plans:
            if plan.gpu.spec != self._gpu.spec:
                raise InputError(
                    f"the plan is for {plan.gpu.spec}, but this rank runs on {self._gpu.name} ({self._gpu.spec}). "
                    f"Plan with gpu={self._gpu.spec!r}."
                )
        # Only calls of a known kind are safe to launch on zeros. The others' kernels load at their first use.
        return group([replace(plan, replays=(), rehearsals=(), inputs=None, other_servers=()) for plan in plans])

    def _bake(self, targets: list[BakeTarget]) -> list[Inspection]:
        started = time.monotonic()
        baked = complete_in_child(self._cache, targets, self._store, self._progress, self._check)
        if baked.rejected:
            raise InputError("\n".join(baked.rejected.values()))
        if baked.fetched or baked.reused:
            log.info("fetched %d DeepGEMM kernels from the store, and reused %d", len(baked.fetched), len(baked.reused))
        if baked.compiled:
            seconds, compiled = round(time.monotonic() - started, 3), len(baked.compiled)
            self._compiled, self._bake_seconds = self._compiled + compiled, self._bake_seconds + seconds
            kernels = sum(len(inspection.sources) for inspection in baked.inspections)
            counts = {"kernels": kernels, "compiled": compiled, "cached": kernels - compiled}
            events.emit("bake", **counts, seconds=seconds, cache_dir=self._cache.root)
            report.baked(baked.compiled, seconds)
            report.claim_line(self._plan)  # before the first rank does, which may have compiled nothing
        return baked.inspections

    def _bake_plan(self) -> None:
        self._baked = self._bake(self._targets.result())

    def _load(self, more: Plan | None, started: float) -> LoadResult:
        # A rank that did not bake checks for itself: it may have other shapes, or another folder.
        if more and more.shapes:
            baked = self._bake(self._targets_of([self._plan, more]))
        else:
            baked = self._baked or self._bake(self._targets.result())
        cache = self._cache
        if not baked:
            return LoadResult(cache_dir=cache.root)
        kernels, not_loaded, missed = sum(len(inspection.sources) for inspection in baked), [], []
        for inspection in baked:
            left, compiled = loader.load(inspection, cache, self._budget)
            not_loaded += left
            missed += compiled
        if not_loaded:
            log.warning(
                "%d DeepGEMM kernels will load at first use: they do not fit the memory budget, or need a setting "
                "that could not be put back",
                len(not_loaded),
            )
        if missed:
            log.warning("DeepGEMM missed the cache and compiled %s. Run `dgprecompile verify`.", ", ".join(missed))
        seconds, loaded = time.monotonic() - started, kernels - len(not_loaded)
        return LoadResult(kernels, loaded, tuple(not_loaded), self._compiled, tuple(missed), seconds, cache.root)


def warm_up(
    plan: Plan,
    cache_dir: CacheDir = None,
    *,
    memory_budget: int | None = None,
    meet: bool = True,
    timeout: float = 1800,
    remote: str | os.PathLike[str] | None = None,
    remote_read_only: bool = False,
    group: Any = None,
) -> LoadResult:
    """`Launch` and `finish` in one call. On a warm cache it discovers nothing and writes nothing."""
    options: dict[str, Any] = {"memory_budget": memory_budget, "remote": remote, "remote_read_only": remote_read_only}
    return Launch(plan, cache_dir, meet=meet, timeout=timeout, group=group, **options).finish()
