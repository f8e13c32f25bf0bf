"""Builds what the engine asks of the other JITs, in forks of its process, which have all that a build needs."""

import math
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from dgprecompile.host.resources import BYTES_PER_JOB, within_max_jobs
from dgprecompile.host.slots import Slots
from dgprecompile.jits import OTHER_JITS
from dgprecompile.jits.protocol import UNKNOWN_JIT, Build, Graphs
from dgprecompile.rehearsal.stage.limits import OutOfRoom, OutOfTime, watched

# How nvcc, gcc, a shell and ninja say that a compiler got SIGKILL.
_KILLED = re.compile(r"died due to signal 9|Killed signal terminated|^Killed$|\[code=137\]", re.MULTILINE)


class _Job(NamedTuple):
    number: int
    jit: str
    name: str
    build: Build
    cores: int
    memory: int  # of each of its compilers


class Forks:
    """Implements `Builds` with forks of this process. `settings` is None where only DeepGEMM's calls are wanted."""

    def __init__(self, settings: Mapping[str, Any] | None, report: Callable[..., None]) -> None:
        self._settings, self._report = settings or {}, report
        self.building: str | None = None
        self.graphs = Graphs(*self._settings.get("graphs", ()))
        self.lifts: list[Callable[[], AbstractContextManager[Any]]] = []  # each undoes a change to torch for a while
        self._skipped: set[str] = set() if settings else {*OTHER_JITS, UNKNOWN_JIT}
        self._left: set[tuple[str, str]] = set()
        self._numbers, self.batch, self.reach = count(), "", 0
        self._after_traffic: list[tuple[str, Callable[[Sequence[int]], None]]] = []
        self._waiting: list[_Job] = []
        self._running: list[Callable[[], bool]] = []

    def takes(self, jit: str) -> bool:
        return jit not in self._skipped and self.building is None

    @contextmanager
    def asking(self, jit: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self._skipped.add(jit)
            self._report(jit=jit, skipped=f"it does not work as expected ({type(error).__name__}: {error})")

    def root(self, jit: str) -> Path:
        return Path(self._settings["roots"][jit])

    @contextmanager
    def unstubbed(self) -> Iterator[None]:
        with ExitStack() as lifted:
            for lift in self.lifts:
                lifted.enter_context(lift())
            yield

    def check_cache(self, jit: str, chosen: str | Path) -> None:
        if Path(chosen) != (foreseen := self.root(jit)):
            raise LookupError(f"its cache is {chosen}, and not {foreseen}".replace(os.environ["HOME"], "~"))

    def leave(self, jit: str, what: str) -> None:
        if (self.takes(jit) or self.building == jit) and (jit, what) not in self._left:
            self._left.add((jit, what))
            self._report(jit=jit, left=what)

    def now(self, jit: str, name: str, build: Build, cores: int = 1, memory: int = BYTES_PER_JOB) -> Callable[[], bool]:
        return self._fork(iter([self._job(jit, name, build, cores, memory)]))

    def later(self, jit: str, name: str, build: Build, memory: int = BYTES_PER_JOB) -> None:
        self._waiting.append(self._job(jit, name, build, 1, memory))

    def after_traffic(self, jit: str, ask: Callable[[Sequence[int]], None]) -> None:
        self._after_traffic.append((jit, ask))

    def finish(self, limits: Sequence[int] = ()) -> None:
        for jit, ask in self._after_traffic:
            if self.takes(jit):
                with self.asking(jit):
                    ask(limits)
        jobs = self._waiting
        # Forked processes share a file's offset, which makes it an atomic counter.
        counter = os.memfd_create("counter")

        def claims() -> Iterator[_Job]:
            while (index := os.lseek(counter, 1, os.SEEK_CUR) - 1) < len(jobs):
                yield jobs[index]

        for _ in range(min(len(jobs), self._slots().jobs) if jobs else 0):
            self._fork(claims())
        for wait in self._running:
            wait()

    def _job(self, jit: str, name: str, build: Build, cores: int, memory: int) -> _Job:
        job = _Job(next(self._numbers), jit, name, build, cores, memory)
        self._report(jit=jit, asked=job.number, name=name)
        return job

    def _slots(self) -> Slots:
        """Those that builds may use. The server's command may set MAX_JOBS, and the engine has taken memory since."""
        folder, jobs, memory = self._settings["slots"]
        return Slots(folder, within_max_jobs(jobs), memory - psutil.Process().memory_info().rss)

    def _fork(self, jobs: Iterator[_Job]) -> Callable[[], bool]:
        slots = self._slots()
        if (pid := os.fork()) == 0:
            status = 1
            try:
                # A build may ask for the GPU's architecture, and a fork does the dry device no harm.
                if cuda := sys.modules.get("torch.cuda"):
                    vars(cuda)["_is_in_bad_fork"] = lambda: False
                status = 0 if all([self._run(job, slots) for job in jobs]) else 1  # noqa: C419  # each one is tried
            finally:
                sys.stdout.flush()
                os._exit(status)
        self._running.append(cache(lambda: os.waitpid(pid, 0)[1] == 0))
        return self._running[-1]

    def _run(self, job: _Job, slots: Slots) -> bool:
        compilers, taken = slots.fit(job.cores, job.memory)
        self.building, seconds = job.jit, self._settings["seconds"]
        if [job.jit, job.name] in self._settings["broken"]:  # the run as another rank has reported it
            self._report(ended=job.number)
            return False
        if (gate := self._settings["gate"]) and job.memory > slots.memory:
            self._report(ended=job.number, broke="its compiler needs more memory than a server can spare")
            return False
        try:
            with slots.held(taken):
                self._report(began=job.number)
                if gate:
                    _pass(Path(gate, str(job.number)))
                folders = _built(job.build, compilers, math.inf if seconds is None else time.monotonic() + seconds)
        except OutOfTime:
            self._report(ended=job.number, broke=f"stopped after {seconds} s, by DGPRECOMPILE_BUILD_TIMEOUT")
        except Exception as error:
            traceback.print_exc()
            self._report(ended=job.number, broke=_why(error))
        else:
            self._report(ended=job.number, folders=folders)
            return True
        return False


def _pass(gate: Path) -> None:
    while not gate.exists():
        time.sleep(0.01)
    gate.unlink()


def _built(build: Build, compilers: int, deadline: float) -> list[str]:
    """Run a build, and go on with half as many compilers whenever memory runs short. ninja keeps what they finished."""
    while True:
        os.environ["MAX_JOBS"] = str(compilers)
        try:
            with watched(deadline, compilers):
                return list(map(str, build()))
        except OutOfRoom:
            pass
        except Exception as error:
            if compilers == 1 or not _KILLED.search(str(error)):
                raise
        compilers //= 2
        print(f"dgprecompile: memory is short, so a build goes on with MAX_JOBS={compilers}", flush=True)


def _why(error: Exception) -> str:
    if _KILLED.search(str(error)):
        return "its compiler was killed, as happens when memory runs out. Give the bake more memory."
    said = [line for line in str(error).splitlines() if "error" in line.lower() and len(line) < 400]
    return f"{type(error).__name__}: {said[0] if said else str(error)[:400]}"
