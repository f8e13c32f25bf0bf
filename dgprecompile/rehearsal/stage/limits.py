"""Stops a build that passes its time, or that is about to use up the memory. It runs in the build's own process."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

import psutil

from dgprecompile.host.resources import memory_for_jobs

_SECONDS_BETWEEN_LOOKS = 0.2


class OutOfTime(BaseException):
    """It is no Exception, since a JIT may catch those and try again."""


class OutOfRoom(BaseException):
    """Fewer compilers must run at once. Linux would kill one, and Kubernetes then kills the whole container."""


@contextmanager
def watched(deadline: float, compilers: int) -> Iterator[None]:
    """Raises inside the block, with its compilers killed, once a limit is reached. A lone one may use all memory."""

    def look(*_: Any) -> None:
        if (late := monotonic() >= deadline) or (compilers > 1 and memory_for_jobs() < 0):
            signal.setitimer(signal.ITIMER_REAL, 0)
            _kill_below(psutil.Process())
            raise OutOfTime if late else OutOfRoom

    if monotonic() >= deadline:
        raise OutOfTime
    earlier = signal.signal(signal.SIGALRM, look)
    if compilers > 1 or deadline < float("inf"):
        signal.setitimer(signal.ITIMER_REAL, _SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_LOOKS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def _kill_below(parent: psutil.Process) -> None:
    """Kill a tree of processes. ninja gives each compiler a group of its own, so no one signal reaches them all."""
    for child in parent.children():
        with suppress(psutil.NoSuchProcess):
            child.suspend()  # so that it starts no other meanwhile
            _kill_below(child)
            child.kill()
