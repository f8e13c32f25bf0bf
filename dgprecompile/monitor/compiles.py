"""What the hooks call in a server's processes. Nothing here raises, but for a refusal that was asked for.

A JIT gets here once for each kernel, as it loads or compiles that, and never for a launch.
"""

import fcntl
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from dgprecompile.host.stand_ins import REFUSED
from dgprecompile.monitor import journal
from dgprecompile.monitor.nvcc import flags_digest
from dgprecompile.monitor.start_up import STORE, TUNING
from dgprecompile.monitor.turns import Turns

_POLL_SECONDS = 0.02


class RefusedError(RuntimeError):
    """`--on-miss error` forbids a compile."""


@dataclass
class Server:
    """What the plugin has found out for this process. Without one, compiles are only reported."""

    roots: dict[str, Path] = field(default_factory=dict)  # each JIT's cache
    turns: Turns | None = None
    patience: float = 0  # the seconds that it may still spend waiting for the sidecar
    tuners: list[Callable[[], bool]] = field(default_factory=list)  # each tells whether a library is tuning


class _Thread(threading.local):
    name = ""  # of the kernel that is being looked up
    is_compiling = is_tuning = False


server, _thread = Server(), _Thread()


def _sidecars_note() -> bytes | None:
    """What the sidecar has written to its file, which is nothing until it has fetched. None if none runs."""
    with suppress(OSError), open(os.environ.get(journal.SIDECAR, ""), "rb") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return stream.read()
    return None


def _wait_while(is_busy: Callable[[], bool], part: str) -> bool:
    if waits := server.patience > 0 and is_busy():
        deadline = time.monotonic() + server.patience
        with journal.timed(part):
            while is_busy() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        server.patience = deadline - time.monotonic()
    return waits


def wait_for_store() -> None:
    _wait_while(lambda: _sidecars_note() == b"", STORE)


@contextmanager
def turn(jit: str, name: str) -> Iterator[bool]:
    """Goes around a JIT's look-up and its compile. It waits for the store, and for a build of this name that runs.

    It yields whether it has waited for such a build.
    """
    earlier, _thread.name, has_waited = _thread.name, name, False
    with ExitStack() as undo:
        undo.callback(setattr, _thread, "name", earlier)
        with suppress(OSError):
            wait_for_store()
            if turns := server.turns:
                turns.announce(jit, name)
                undo.callback(turns.release, jit, name)
                has_waited = _wait_while(lambda: turns.is_contested(jit, name), jit)
        yield has_waited


def _is_refused(jit: str) -> bool:
    """No bake can do a tuning, so nor are its kernels refused."""
    is_covered = jit in os.environ.get(REFUSED, "").split()
    return is_covered and not (_thread.is_tuning or any(is_tuning() for is_tuning in server.tuners))


@contextmanager
def compiling(jit: str, name: str = "", key: str = "", product: Callable[[], object] | None = None) -> Iterator[None]:
    """Goes around a compile, and reports or refuses it. One that is part of another is not reported.

    `name` defaults to that of the turn. Ranks that give the same `key` count as one. A build tool may find nothing to
    do, so with `product`, which gives the state of the output or None, only a change of that state counts.
    """
    if _thread.is_compiling:
        yield
        return
    name, before = name or _thread.name or "kernel", product and product()
    details = {"jit": jit, "kernel": name, "key": key or uuid.uuid4().hex, "began": time.time()}
    if before is None and _is_refused(jit):
        journal.send("refused", **details)
        raise RefusedError(f"dgprecompile: refused to compile {jit}'s {name}, which is not in the cache")
    if before is None:
        journal.send("compiling", **details)
    _thread.is_compiling = True
    try:
        yield
    finally:
        _thread.is_compiling = False
        if not product or before is None or product() != before:
            journal.send("compiled", **details)


@contextmanager
def tuning() -> Iterator[None]:
    earlier, _thread.is_tuning = _thread.is_tuning, True
    try:
        with journal.timed(TUNING):
            yield
    finally:
        _thread.is_tuning = earlier


def is_learning() -> bool:
    """Whether a sidecar will seal what this process builds."""
    return bool(server.roots) and _sidecars_note() is not None


def built(jit: str, folder: str | Path) -> None:
    """Hand the sidecar an artifact that this process has just finished."""
    journal.send("built", jit=jit, folder=os.path.abspath(folder), flags=flags_digest())
