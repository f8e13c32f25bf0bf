"""Keeps the engine from writing outside the folders that it is given, and from starting anything but compilers.

The engines' flags that name such things are left out already, and the dry device shuts out the network and real
GPUs. This is for whatever a new release adds. It guards against accidents, not against hostile code.
"""

import errno
import multiprocessing.process
import os
import re
import resource
import sys
from collections.abc import Callable
from typing import Any

_PROGRAMS = re.compile(
    r"(.*-)?(cc|clang|c\+\+|gcc|g\+\+|ld|nvcc|ptxas|ninja|cuobjdump|ldconfig|uname|which|file|lscpu)(-blackwell)?[-.\d]*"
    r"|nvrtc_compile"  # Humming's
)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT

# Audit events that change files, and which of their arguments are the paths that change.
_CHANGES = {"os.mkdir": [0], "os.remove": [0], "os.rmdir": [0], "os.truncate": [0], "os.rename": [0, 1]}
_CHANGES |= {"os.symlink": [1], "os.link": [1], "os.chmod": [0], "shutil.rmtree": [0]}
_STARTS = ("subprocess.Popen", "os.posix_spawn", "os.exec", "os.system")
_AUDITED = {"open", *_CHANGES, *_STARTS}


def confine(folders: list[str], on_start: Callable[[list[str]], None]) -> None:
    """`on_start` is given the words of each program that is started. A hook of its own would slow every audit event."""
    folders = [*folders, *filter(None, [sys.pycache_prefix])]
    allowed = (*(os.path.realpath(folder) + "/" for folder in folders), "/dev/null", "/proc/")

    def check(path: Any) -> None:
        if not isinstance(path, int):
            real = os.path.realpath(os.fsdecode(path))
            on_the_way = not os.path.lexists(real) and any(place.startswith(real + "/") for place in allowed)
            if not ((real + "/").startswith(allowed) or on_the_way or "__pycache__" in real):
                raise PermissionError(errno.EACCES, "a rehearsal writes only to its own folder", real)

    def audit(event: str, details: tuple[Any, ...]) -> None:
        if event not in _AUDITED:  # most are of `id` and of frames, by the million
            return
        if event == "open" and details[2] & _WRITING:
            check(details[0])
        elif event in _CHANGES:
            # A name that is relative to a folder's descriptor comes from rmtree, whose root has been checked.
            exists = event == "os.mkdir" and os.path.isdir(details[0])
            if not exists and not (event in ("os.remove", "os.rmdir") and details[1] != -1):
                for index in _CHANGES[event]:
                    check(details[index])
        elif event in _STARTS:
            program = os.path.basename(os.fsdecode(details[0]))
            if not _PROGRAMS.fullmatch(program):
                raise FileNotFoundError(errno.ENOENT, "a rehearsal starts only compilers", program)
            arguments = details[1][1:] if len(details) > 1 else []
            on_start([program, *map(os.fsdecode, arguments)])

    def refuse(process: Any) -> None:
        raise PermissionError(f"a rehearsal starts no other process, such as {process.name}")

    multiprocessing.process.BaseProcess.start = refuse  # type: ignore[assignment,method-assign]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.addaudithook(audit)
