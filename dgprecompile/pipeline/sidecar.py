"""The process that works beside a live server: it fetches, bakes what is lacking, and keeps what the server learns.

Its standard input is a file that it has locked. The server waits for the store while that file is locked and empty.
"""

import fcntl
import json
import logging
import math
import os
import shlex
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from dgprecompile.cache.artifacts import Artifact
from dgprecompile.cache.learned import Learned
from dgprecompile.cache.rehearsals import REHEARSALS
from dgprecompile.core.errors import DgprecompileError
from dgprecompile.core.gpus import KNOWN
from dgprecompile.core.plan import Plan
from dgprecompile.core.secrets import HIDDEN, hide
from dgprecompile.core.sizes import parse_size
from dgprecompile.core.switches import store_is_read_only
from dgprecompile.core.variables import Variables
from dgprecompile.engines import ENGINES
from dgprecompile.engines.secrets import hide_in_command
from dgprecompile.host.resources import BYTES_PER_JOB, cores_beside_a_server, memory_for_jobs
from dgprecompile.monitor import journal
from dgprecompile.monitor.family import parent_of
from dgprecompile.monitor.turns import BAKE, Turns
from dgprecompile.pipeline.bake import Bake
from dgprecompile.pipeline.builders import rehearsed
from dgprecompile.pipeline.folders import cache_for
from dgprecompile.pipeline.learning import Learning
from dgprecompile.pipeline.options import Beside, Options, store_named, store_of_server
from dgprecompile.pipeline.plugin_setup import read_additions, read_coverage
from dgprecompile.pipeline.rehearsing import request_for
from dgprecompile.pipeline.sealing import Sealer
from dgprecompile.pipeline.sidecar_job import JOB, Job
from dgprecompile.pipeline.survey import Survey, roots_of, survey
from dgprecompile.planning.planner import plan

# Of the memory that is free as the server starts. A rehearsal takes about 3 GiB, and needs room for a compiler.
_SHARE, _LEAST_BYTES = 0.4, parse_size("5GiB")
_RESERVE = 0.1  # the bake is stopped if less than this is left of that memory
_POLL_SECONDS = 0.2
_QUIET_SECONDS, _SECONDS_BETWEEN_UPLOADS = 1, 3


def _say(text: str) -> None:
    journal.send("say", text=hide(text))


def _stop_fetching() -> None:
    """Let the server go on. It then no longer waits for this thread, which gives way with all that it starts."""
    os.write(0, b".")
    os.nice(19)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(record.getMessage())


@contextmanager
def _survived(cost: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, DgprecompileError) else f"{type(error).__name__}: {error}"
        _say(f"{cost}: {' '.join(cause.split())[:1000]}")


def _plan(job: Job) -> Plan:
    """The server's plan, with --multi-gpu-graphs if that is how it was baked."""
    variables = Variables(os.environ)
    options: dict[str, Any] = {**read_additions(variables), **read_coverage(ENGINES[job.engine], variables)}
    options |= {"command": job.command, "engine": job.engine, "all_jits": True, "needs_gpu": True}
    usual = plan(**options)
    if usual.inputs.flags.gpus > 1:
        with_graphs = plan(**options, multi_gpu_graphs=True)
        store, key = store_of_server(None, False), request_for(with_graphs).key_for_other_jits
        is_here = [not survey(cache_for([own], None), own, roots_of(own)).unbaked for own in (with_graphs, usual)]
        if is_here[0] or (not is_here[1] and store and store.has(f"jits/{key}")):
            return with_graphs
    return usual


class Sidecar:
    def __init__(self, job: Job) -> None:
        self._job, self._room, self._plan = job, memory_for_jobs(), _plan(job)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the plan has the GPU's description, and nothing here may use it
        self._cache, self._store = cache_for([self._plan], None), store_of_server(None, False)
        self._learning = Learning(self._cache, self._plan)
        self._sealer, self._baking = Sealer(self._cache, self._learning), threading.Thread(target=self._bake)

    def run(self) -> NoReturn:
        here = self._survey()
        if not here.problems:  # a cache that is whole never waits for the store
            _stop_fetching()
        self._found = here
        with _survived("nothing is fetched for the other JITs"):
            if here.problems and self._store:
                self._found = rehearsed.look_up(self._cache, self._plan, self._learning.roots, self._store)
            if self._store:
                self._learning.fetch(self._store)
        _stop_fetching()
        self._describe()
        if here.problems:
            self._baking.start()
        self._learn()

    def _survey(self) -> Survey:
        return survey(self._cache, self._plan, self._learning.roots)

    def _describe(self) -> None:
        gpu, command = self._plan.gpu, shlex.join(hide_in_command(self._job.command, [self._plan.model]))
        command = "SERVER COMMAND" if HIDDEN in command else command  # which could not be pasted
        name = next((name for name, known in KNOWN.items() if known.cuda_name == gpu.cuda_name), gpu.spec)
        uploads = bool(self._store and self._store.remote.may_write)
        journal.send("facts", command=command, gpu=name, is_baked=not self._found.problems, uploads=uploads)

    def _bake(self) -> None:
        """Run the bake. If all was fetched, that only adds DeepGEMM's kernels and the records."""
        with _survived("the server compiles what it lacks, since the bake beside it failed"):
            # One server on a node bakes into these caches at a time, and the others then find most of it done.
            with open(f"{self._job.turns}.bake", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if (rehearses := bool(self._survey().problems)) and (why := self._why_not()):
                    _say(f"the server compiles what it lacks, and nothing is baked beside it, since {why}")
                    return
                if rehearses:
                    _say("what is not baked is being built beside the server; DGPRECOMPILE_ALL_JITS=0 forbids that")
                memory = int(self._room * _SHARE)
                jobs = max(1, min(cores_beside_a_server(), memory // BYTES_PER_JOB))
                beside = Beside(Turns(Path(self._job.turns), BAKE), memory, self._sealer.catch_up, _note_baked)
                options = Options(jobs, store=self._store, allow_partial=True, for_server=True, beside=beside)
                result = Bake([self._plan], self._cache.setting, options, None).run(None)
            if rehearses:
                compiled = sum(own["compiled"] for own in result.jits.values())
                gaps = f", with {len(result.gaps)} gaps, such as {result.gaps[0]}" if result.gaps else ""
                _say(f"the bake beside the server has built {compiled} kernels in {result.seconds:.0f} s{gaps}")

    def _why_not(self) -> str | None:
        if self._job.why_not_bake:
            return self._job.why_not_bake
        failed = self._cache.folder_of(REHEARSALS) / f"{request_for(self._plan).key}.log"
        if failed.exists() and self._survey().unbaked:
            return f"a rehearsal has failed before. Read {failed}, and delete it to try again"
        if self._room * _SHARE < _LEAST_BYTES:
            needed = _LEAST_BYTES / _SHARE / (1 << 30) + 1
            return f"that takes {needed:.1f} GiB of free memory, and {self._room / (1 << 30) + 1:.1f} GiB is free"
        return None

    def _learn(self) -> NoReturn:
        """Record what the server builds whenever it pauses. Upload that only once it has proved that it starts."""
        last, changed, next_upload = None, math.inf, 0.0
        unsent: Learned | None = None
        while True:
            with _survived("what the server compiles is not kept"):
                is_baking, now = self._baking.is_alive(), time.monotonic()
                # What an unfinished bake has built is in no inventory.
                known = {*self._sealer.catch_up(), *(() if is_baking else self._sealer.baked)}
                if last != (known, is_baking):
                    last, changed = (known, is_baking), now
                elif now > changed + _QUIET_SECONDS:
                    changed = math.inf
                    unsent = self._learning.save(known)
                elif unsent and self._sealer.is_ready and now > next_upload:
                    record, unsent = unsent, None
                    # A new connection has the time for a large upload, and tries again a store that was down.
                    if (store := store_named(None, store_is_read_only())) and self._learning.upload(store, record):
                        next_upload = now + _SECONDS_BETWEEN_UPLOADS
            time.sleep(_POLL_SECONDS)

    def is_short_of_memory(self) -> bool:
        return self._baking.is_alive() and memory_for_jobs() < self._room * _RESERVE


def _note_baked(artifact: Artifact) -> None:
    journal.send("baked", jit=artifact.jit, key=artifact.key)


def _end() -> NoReturn:
    """Exit at once. The watchdogs of the bake's children then kill those."""
    with suppress(OSError):
        os.unlink(os.environ[journal.SIDECAR])
    os._exit(0)


def _watch(job: Job, variables: dict[str, str], running: list[Sidecar]) -> NoReturn:
    while parent_of(str(job.server)):
        if any(sidecar.is_short_of_memory() for sidecar in running):
            # An exec closes the watchdogs' pipes and frees the bake's locks, as an exit does.
            os.execve(
                sys.executable,
                sys.orig_argv,
                {**variables, JOB: json.dumps(job._replace(why_not_bake="memory is short"))},
            )
        time.sleep(_POLL_SECONDS)
    _end()


def main() -> None:
    job, running = Job(*json.loads(os.environ.pop(JOB))), list[Sidecar]()
    threading.Thread(target=_watch, args=(job, dict(os.environ), running), daemon=True).start()
    if not os.environ.get("DGPRECOMPILE_REMOTE", "").strip():
        _stop_fetching()
    logging.getLogger("dgprecompile").addHandler(_Warnings(logging.WARNING))
    with suppress(OSError):  # where the system chooses whom to kill for memory, it takes these processes first
        Path("/proc/self/oom_score_adj").write_text("1000")
    with _survived("the other JITs are left to the server"):
        running.append(Sidecar(job))
        running[0].run()
    _end()
