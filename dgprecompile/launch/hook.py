"""The call that a server makes at launch."""

import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from threading import Thread
from typing import Any

import symm_guard
from dgprecompile.core import events
from dgprecompile.core.errors import BakeError, InputError
from dgprecompile.core.plan import Plan
from dgprecompile.host.gpu import current_gpu
from dgprecompile.launch import loader, misses, report
from dgprecompile.launch.loader import LoadResult
from dgprecompile.pipeline.completing import complete
from dgprecompile.pipeline.folders import CacheDir
from dgprecompile.pipeline.options import Options, store_of_server
from dgprecompile.pipeline.targets import Inspection, group

log = logging.getLogger(__name__)

_MEETING = "dgprecompile"


@contextmanager
def _as_bake_error() -> Iterator[None]:
    try:
        yield
    except symm_guard.PeerError as error:
        raise BakeError(f"DeepGEMM's kernels are not ready: {error}") from error


def decline(cause: BaseException) -> None:
    """In place of a `Launch`, on a rank that cannot make one, so that the others do not wait for it."""
    with suppress(Exception):  # `cause` is the error to report
        symm_guard.NodeJob(lambda: None, name=_MEETING, timeout=30, background=False).cancel(cause)


class Launch:
    """Starts baking what `plan` lacks, in the background, on the first rank of each node.

    Make one on every rank once its device is set, load the weights, then call `finish`.

    `cache_dir` defaults to DG_JIT_CACHE_DIR, else to the engine's folder; DeepGEMM is pointed at it.
    `memory_budget`, in bytes, defaults to the device's free memory less headroom. With `meet=False` this
    rank waits for no other, and only takes the node's lock: use it for a draft model, or a rank that rejoins
    alone. With `arrival`, a rank that has made no Launch that many seconds after this one is a failure.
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
    ) -> None:
        import torch.distributed as dist

        try:
            self._cache = loader.point_at(cache_dir, plan.engine)
            self._gpu, store = current_gpu(), store_of_server(None if remote is None else str(remote), remote_read_only)
        except Exception as error:
            if meet:
                decline(error)
            raise
        self._progress = report.BakeProgress()
        self._plan, self._budget = plan, memory_budget
        self._options = Options(progress=self._progress, remote=store)
        self._baked: list[Inspection] | None = None
        self._compiled, self._bake_seconds = 0, 0.0
        self._result: LoadResult | None = None
        self._job: symm_guard.NodeJob | None = None
        self._alone: Future[None] = Future()
        # Anything that can fail on one rank alone is done inside the job, so that a failure reaches the other ranks.
        if meet and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            with _as_bake_error():
                self._job = symm_guard.NodeJob(self._bake_plan, name=_MEETING, timeout=timeout, arrival=arrival)
        else:
            Thread(target=self._bake_alone, name="dgprecompile", daemon=True).start()

    def finish(self, more: Plan | None = None) -> LoadResult:
        """Wait for every node's bake, load the kernels on this rank, and wait until every rank has.

        Call it before the KV cache is sized and before any forward pass. `more` adds shapes that only the
        loaded model showed. A failure on any rank raises on all of them.
        """
        if self._result is None:
            started = time.monotonic()
            try:
                with _as_bake_error():
                    if self._job is None:
                        self._alone.result()
                        self._result = self._load(more, started)
                    else:
                        self._result = self._job.wait(lambda: self._load(more, started))
            except BaseException as error:
                if self._job is not None:  # another rank may have failed while this one bakes
                    self.cancel(error)
                raise
            report.loaded(self._plan, self._result, self._bake_seconds, self._job is None or self._job.worked)
        return self._result

    def cancel(self, cause: BaseException) -> None:
        """In place of `finish`, on a rank that cannot go on. The bake stops, and `finish` raises on the others."""
        self._progress.stop()
        if self._job is not None:
            self._job.cancel(cause)

    def _bake(self, plans: list[Plan]) -> list[Inspection]:
        for plan in plans:
            if plan.gpu.spec != self._gpu.spec:
                raise InputError(
                    f"the plan is for {plan.gpu.spec}, but this rank runs on {self._gpu.name} ({self._gpu.spec}). "
                    f"Plan with gpu={self._gpu.spec!r}."
                )
        started = time.monotonic()
        # Only calls of a known kind are safe to launch on zeros. The others' kernels load at their first use.
        baked = complete(self._cache, group([replace(p, replays=(), rehearsals=()) for p in plans]), self._options)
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
            misses.note_baked(baked.compiled)
            report.claim_line(self._plan)  # before the first rank does, which may have compiled nothing
        return baked.inspections

    def _bake_plan(self) -> None:
        self._baked = self._bake([self._plan])

    def _bake_alone(self) -> None:
        try:
            self._bake_plan()
            self._alone.set_result(None)
        except BaseException as error:
            self._alone.set_exception(error)

    def _load(self, more: Plan | None, started: float) -> LoadResult:
        # A rank that did not bake checks for itself: it may have other shapes, or another folder.
        extra = [more] if more and more.shapes else []
        cache, baked = self._cache, self._baked if self._baked and not extra else self._bake([self._plan, *extra])
        if not baked:
            return LoadResult(cache_dir=cache.root)
        kernels, not_loaded, missed = sum(len(inspection.sources) for inspection in baked), [], []
        for inspection in baked:
            over_budget, compiled = loader.load(inspection, cache, self._budget)
            not_loaded += over_budget
            missed += compiled
        if not_loaded:
            log.warning("%d DeepGEMM kernels do not fit the memory budget, and will load at first use", len(not_loaded))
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
) -> LoadResult:
    """`Launch` and `finish` in one call. On a warm cache it discovers nothing and writes nothing."""
    options: dict[str, Any] = {"memory_budget": memory_budget, "remote": remote, "remote_read_only": remote_read_only}
    return Launch(plan, cache_dir, meet=meet, timeout=timeout, **options).finish()
