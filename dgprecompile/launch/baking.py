"""Runs a server's bake in a child process.

A server may fork at any moment, and each fork keeps a copy of every open pipe and lock. So the bake's are opened in
a process that the server cannot fork. The two talk through files with no name, whose copies hold nobody up.
"""

import logging
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from dgprecompile.cache.local import Cache
from dgprecompile.cache.remote import Remote
from dgprecompile.cache.store import Store
from dgprecompile.core.errors import BakeError, DgprecompileError, SetupError
from dgprecompile.core.progress import Progress
from dgprecompile.host.processes import main_of, nameless_file, python_path
from dgprecompile.pipeline import sharing
from dgprecompile.pipeline.builders.deep_gemm import complete
from dgprecompile.pipeline.builders.entries import Baked
from dgprecompile.pipeline.options import Options
from dgprecompile.pipeline.targets import BakeTarget, inspect_cache

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02


def complete_in_child(
    cache: Cache, targets: list[BakeTarget], shared: Store | None, progress: Progress, check: Callable[[], None]
) -> Baked:
    """Add what the cache lacks. A complete cache starts no process. `check` is called often, and raises to stop."""
    inspections = [inspect_cache(cache, target) for target in targets]
    if not any(found.undiscovered() or not all(h.usable for h in found.health.values()) for found in inspections):
        return Baked(inspections)
    remote = shared and shared.remote
    store = remote and (remote.url, remote.readable, remote.writable, remote.timeout)
    with ExitStack() as undo:
        job, replies, errors = (undo.enter_context(open(nameless_file(), "r+b")) for _ in range(3))
        pickle.dump((os.getpid(), cache, targets, store), job)
        job.seek(0)
        child = _Child([job.fileno(), replies.fileno(), errors.fileno()])
        undo.callback(child.end)
        for kind, *details in _messages(replies.fileno(), child, check):
            if kind == "progress":
                progress(*details)
            elif kind == "log":
                logging.getLogger(details[0]).log(details[1], "%s", details[2])
            elif kind == "store" and remote:  # so that the server waits only once for a store that is down
                remote.readable, remote.writable = details
            elif isinstance(outcome := details[0], Baked):
                return outcome
            else:
                raise outcome
        errors.seek(0)
        said = errors.read().decode(errors="replace").strip().rpartition("\n")[2][:300] or "nothing"
        raise BakeError(
            f"the process that bakes has died ({child.fate}), and said {said}. "
            "If the system killed it, allow more memory. Finished kernels are kept."
        )


class _Child:
    """The bake's process. It avoids `subprocess`, which waits for the end of a pipe that a fork could keep open."""

    def __init__(self, streams: list[int]) -> None:
        self.fate = ""
        environment = {name: value for name, value in os.environ.items() if name and name != "LD_PRELOAD"}
        try:
            self._pid = os.posix_spawn(
                sys.executable,
                main_of(__name__),
                environment | {"PYTHONPATH": python_path(), "DGPRECOMPILE_RECORD": ""},
                file_actions=[(os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)],
                setpgroup=0,
                setsigmask=(),
                setsigdef=[signal.SIGCHLD],
            )
        except OSError as error:
            raise SetupError(
                f"cannot start {sys.executable} to bake: {error.strerror}. Check ulimit -u, or bake beforehand."
            ) from None

    def runs(self) -> bool:
        if not self.fate:
            self._wait(os.WNOHANG)
        return not self.fate

    def end(self) -> None:
        """Kill the process. Its watchdog then stops the compilers, and the system frees its locks."""
        if self.runs():
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            self._wait(0)

    def _wait(self, options: int) -> None:
        try:
            pid, status = os.waitpid(self._pid, options)
        except ChildProcessError:  # the server reaps its children itself
            self.fate = "status unknown"
            return
        if pid:
            code = os.waitstatus_to_exitcode(status)
            self.fate = f"signal {-code}" if code < 0 else f"status {code}"


def _messages(file: int, child: _Child, check: Callable[[], None]) -> Iterator[Any]:
    """Yield the child's messages, one from each line of the file, until it ends."""
    offset, runs = 0, True
    while runs:
        time.sleep(_POLL_SECONDS)
        check()
        runs = child.runs()
        for line in os.pread(file, os.fstat(file).st_size - offset, offset).split(b"\n")[:-1]:
            offset += len(line) + 1
            yield pickle.loads(bytes.fromhex(line.decode()))


class _Sender(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._file, self._writing = os.fdopen(os.dup(1), "w"), threading.Lock()
        os.dup2(2, 1)  # a library may print

    def send(self, *message: Any) -> None:
        with self._writing:
            print(pickle.dumps(message).hex(), file=self._file, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", record.name, record.levelno, record.getMessage())


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(1)


def main() -> None:
    """The child process: run the bake that the standard input describes, and send back how it ended."""
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)  # what the server's libraries let through
    parent, cache, targets, store = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    sender, logger = _Sender(), logging.getLogger("dgprecompile")
    logger.addHandler(sender)
    logger.setLevel(logging.DEBUG)
    if remote := store and Remote(store[0], not store[2], store[3]):
        remote.readable = store[1]
    shared = Store(remote) if remote else None
    options = Options(progress=partial(sender.send, "progress"), store=shared, for_server=True)
    outcome: Baked | DgprecompileError
    try:
        complete(cache, targets, options, baked := Baked())
        if options.store:
            options.store.warn_if_empty()
            for found in baked.inspections:
                for plan in found.target.plans:
                    sharing.push(options, cache, plan, found, baked.pointers)
        outcome = baked
    except DgprecompileError as error:
        outcome = error
    except Exception as error:
        log.debug("%s", traceback.format_exc())
        outcome = BakeError(f"{type(error).__name__}: {error}")
    if remote:
        sender.send("store", remote.readable, remote.writable)
    sender.send("ended", outcome)
    os._exit(0)
