"""Handles SIGINT and SIGTERM. The system drops a signal to PID 1 that has no handler, so one is always installed."""

import os
import signal

received: list[int] = []


class Stopped(BaseException):
    """A signal, as an exception, so that compilers are stopped and staging is cleared on the way out."""


def _caught() -> list[int]:
    return [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN]


def die_of(number: int, frame: object = None) -> None:
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    os._exit(128 + number)  # PID 1 is still here


def end_at_once() -> None:
    for number in _caught():
        signal.signal(number, die_of if os.getpid() == 1 else signal.SIG_DFL)


def unwind_first() -> None:
    """Raise Stopped at the first signal. A second one need not wait, since the watchdog still cleans up."""

    def stop(number: int, frame: object) -> None:
        received.append(number)
        end_at_once()
        raise Stopped

    for number in _caught():
        signal.signal(number, stop)


def before_exec() -> None:
    """Restore the default handlers, and raise Stopped if a signal has come: the exec would lose it."""
    # Python ignores the last two, and the next program would inherit that.
    for number in (*_caught(), signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if received:
        raise Stopped
