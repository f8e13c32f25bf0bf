"""Starts a process that is no child of the server's, which would otherwise wait for it or kill it outright."""

import ctypes
import errno
import os
import shlex
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress

_STACK_BYTES = 1 << 18
# The interpreter starts twice, since a shell cannot leave the session or close descriptors that it does not know.
_DETACH = """
import os, sys
os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
if sys.argv[1] == "fork" and os.fork():
    os._exit(0)
os.setsid()
os.execv(sys.argv[2], sys.argv[2:])
"""


def start_detached(
    command: Sequence[str],
    variables: Mapping[str, str],
    stdin: int | None = None,
    keeps_stderr: bool = False,
    unseen: bool = False,
) -> None:
    """Start a Python `command` in a session of its own, with none of our files but those named. Raises OSError.

    PID 1 adopts whatever detaches itself. With `unseen`, its `wait` does not count the process, which takes a process
    that has one thread. `subprocess` is avoided, since it waits for the end of a pipe that a fork could keep open.
    """
    words = [command[0], "-I", "-S", "-c", _DETACH]
    if unseen and os.getpid() == 1:
        added = [f"{name}={value}" for name, value in variables.items() if os.environ.get(name) != value]
        _start_unseen(f"exec {shlex.join(['env', *added, *words, 'stay', *command])} </dev/null >/dev/null")
        return
    quiet = [0] * (stdin is None) + [1] + [2] * (not keeps_stderr)
    actions: list[tuple[object, ...]] = [] if stdin is None else [(os.POSIX_SPAWN_DUP2, stdin, 0)]
    actions += [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in quiet]
    environment = {name: value for name, value in variables.items() if name}
    pid = os.posix_spawn(
        words[0],
        [*words, "fork", *command],
        environment,
        file_actions=actions,
        setsigmask=(),
        setsigdef=[signal.SIGCHLD],
    )
    with suppress(ChildProcessError):  # the server reaps its children itself
        if os.waitpid(pid, 0)[1]:
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))


def _start_unseen(script: str) -> None:
    """Run a shell script below a child that was cloned with no exit signal, which `wait` passes over.

    An exec would undo that, so it calls `system`.
    """
    libc, stack = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(_STACK_BYTES)
    top = ctypes.c_void_p((ctypes.addressof(stack) + _STACK_BYTES) & ~15)
    if libc.clone(libc.system, top, 0, os.fsencode(script)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
