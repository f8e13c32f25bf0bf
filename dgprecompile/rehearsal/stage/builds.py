"""Builds what the engine asks of the other JITs, in forks of its process, which have all that a build needs."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.host.slots import Slots
from dgprecompile.jits import OTHER_JITS
from dgprecompile.jits.protocol import Build


class _Job(NamedTuple):
    number: int
    build: Build
    cores: int


class Forks:
    """Implements `Builds` with forks of this process. `settings` is None where only DeepGEMM's calls are wanted."""

    def __init__(self, settings: Mapping[str, Any] | None, report: Callable[..., None]) -> None:
        self._settings, self._report, self.in_a_build = settings or {}, report, False
        self._skipped: set[str] = set() if settings else set(OTHER_JITS)
        self._left: set[tuple[str, str]] = set()
        self._numbers = count()
        self._waiting: list[_Job] = []
        self._running: list[Callable[[], bool]] = []

    def takes(self, jit: str) -> bool:
        return jit not in self._skipped and not self.in_a_build

    @contextmanager
    def asking(self, jit: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self._skipped.add(jit)
            self._report(jit=jit, skipped=f"it does not work as expected ({type(error).__name__}: {error})")

    def check_cache(self, jit: str, chosen: str | Path) -> None:
        if Path(chosen) != Path(foreseen := self._settings["roots"][jit]):
            raise LookupError(f"its cache is {chosen}, and not {foreseen}".replace(os.environ["HOME"], "~"))

    def leave(self, jit: str, what: str) -> None:
        if self.takes(jit) and (jit, what) not in self._left:
            self._left.add((jit, what))
            self._report(jit=jit, left=what)

    def now(self, jit: str, name: str, build: Build, cores: int = 1) -> Callable[[], bool]:
        return self._fork(iter([self._job(jit, name, build, cores)]))

    def later(self, jit: str, name: str, build: Build) -> None:
        self._waiting.append(self._job(jit, name, build, 1))

    def finish(self) -> None:
        jobs = self._waiting
        # Forked processes share a file's offset, which makes it an atomic counter.
        counter = os.memfd_create("counter")

        def claims() -> Iterator[_Job]:
            while (index := os.lseek(counter, 1, os.SEEK_CUR) - 1) < len(jobs):
                yield jobs[index]

        for _ in range(min(len(jobs), Slots(*self._settings["slots"]).jobs) if jobs else 0):
            self._fork(claims())
        for wait in self._running:
            wait()

    def _job(self, jit: str, name: str, build: Build, cores: int) -> _Job:
        job = _Job(next(self._numbers), build, cores)
        self._report(jit=jit, asked=job.number, name=name)
        return job

    def _fork(self, jobs: Iterator[_Job]) -> Callable[[], bool]:
        if (pid := os.fork()) == 0:
            status = 1
            try:
                self.in_a_build = True
                # A build may ask for the GPU's architecture, and a fork does the dry device no harm.
                vars(sys.modules["torch.cuda"])["_is_in_bad_fork"] = lambda: False
                status = 0 if all([self._run(job) for job in jobs]) else 1  # noqa: C419  # each one is tried
            finally:
                sys.stdout.flush()
                os._exit(status)
        self._running.append(cache(lambda: os.waitpid(pid, 0)[1] == 0))
        return self._running[-1]

    def _run(self, job: _Job) -> bool:
        slots = Slots(*self._settings["slots"])
        os.environ["MAX_JOBS"] = str(min(job.cores, slots.jobs))
        try:
            with slots.held(job.cores):
                self._report(ended=job.number, folders=list(map(str, job.build())))
        except Exception as error:
            traceback.print_exc()
            said = [line for line in str(error).splitlines() if "error" in line.lower() and len(line) < 400]
            self._report(ended=job.number, broke=f"{type(error).__name__}: {said[0] if said else str(error)[:400]}")
            return False
        return True
