"""Child processes and their scratch folder, neither of which outlives us, even after SIGKILL."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from dgprecompile.core.errors import BakeError, SetupError

# The watchdog's input ends when we close it or die.
_WATCHDOG = 'read -r _; kill -9 "-$1" 2>/dev/null; shift; rm -rf -- "$@" 2>/dev/null || { sleep 1; rm -rf -- "$@"; }'

# A compiler that fills the disk deletes its files as it fails, so a disk with less than this counts as full.
_LEAST_ROOM = 32 << 20


def shell_safe(path: str | Path) -> bool:
    """Whether the path needs no quoting, since DeepGEMM pastes paths into a shell command unquoted."""
    return re.fullmatch(r"[\w@%+=,./:-]+", str(path)) is not None


def scratch_parents() -> list[str]:
    """The temporary folders whose names a shell and LD_PRELOAD take whole."""
    parents = map(os.path.abspath, filter(None, (os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm")))
    return [parent for parent in parents if shell_safe(parent) and ":" not in parent]


def make_scratch_folder(prefix: str = "dgprecompile-") -> Path:
    """A private folder that programs can run from."""
    for parent in scratch_parents():
        with suppress(OSError):
            if not os.statvfs(parent).f_flag & os.ST_NOEXEC:
                return Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    raise SetupError(
        "found no temporary folder that is writable and allows programs to run. "
        "Set TMPDIR to one, with no spaces or quotes in its path."
    )


def nameless_file() -> int:
    """The descriptor of a file that needs no room on a disk, and goes with the last process that has it open."""
    with ExitStack() as opened:
        if hasattr(os, "memfd_create"):  # some builds of Python lack it
            opened.callback(os.close, file := os.memfd_create("dgprecompile"))
        else:
            file = opened.enter_context(tempfile.TemporaryFile()).fileno()
        return int(fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 3))  # never in the place of a closed standard stream


def python_path() -> str:
    """Our module path for a child Python, less the user's folder, whose files could shadow any module."""
    ours = str(Path(__file__).resolve().parents[2])
    paths = [os.path.abspath(path) for path in sys.path if path and os.path.abspath(path) != os.getcwd()]
    return os.pathsep.join(paths if ours in paths else [*paths, ours])


def main_of(module: str) -> list[str]:
    """The command that calls a module's `main`, with no imports from the current folder, which could shadow ours."""
    return [
        sys.executable,
        "-c",
        f"import sys; sys.path[:] = filter(None, sys.path); from {module} import main; main()",
    ]


def _in_group(group: int) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        return {"process_group": group}
    return {"preexec_fn": lambda: os.setpgid(0, group)}


class ChildProcesses:
    """Runs a job's children in one process group. `also_remove` is deleted along with the scratch folder."""

    def __init__(self, also_remove: Sequence[Path] = ()) -> None:
        self.folder = make_scratch_folder()
        # A server's preloaded libraries, and the dry device, are not for compilers.
        self.environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        self.environment["TMPDIR"] = str(self.folder)
        self._lock = threading.Lock()
        self._killed = False
        quiet: dict[str, Any] = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
            "env": {"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
        }
        with ExitStack() as undo:
            # The watchdog cannot do this where no process can be started.
            undo.callback(shutil.rmtree, self.folder, ignore_errors=True)
            self._anchor = subprocess.Popen(["/bin/sh", "-c", "read -r _"], **quiet, **_in_group(0))
            undo.callback(self._anchor.communicate)
            arguments = ["watchdog", *map(str, (self._anchor.pid, self.folder, *also_remove))]
            watchdog = subprocess.Popen(["/bin/sh", "-c", _WATCHDOG, *arguments], **quiet, start_new_session=True)
            undo.callback(watchdog.communicate, b"\n")
            undo.callback(self.kill)
            self._undo = undo.pop_all()

    def start(
        self, command: str | Sequence[str | Path], env: Mapping[str, str] | None = None, **options: Any
    ) -> subprocess.Popen[bytes]:
        """Start a child; `env` adds to the environment that all of them get."""
        options = {"stdin": subprocess.DEVNULL, "cwd": self.folder, **options, **_in_group(self._anchor.pid)}
        with self._lock:
            if self._killed:
                raise BakeError("the job was stopped")
            return subprocess.Popen(command, env={**self.environment, **(env or {})}, **options)

    def run(self, command: str | Sequence[str | Path], **options: Any) -> tuple[int, str]:
        """Run a child to its end; returns its status and all that it printed."""
        with self.start(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options) as child:
            output = child.communicate()[0]
        return child.returncode, output.decode(errors="replace")

    def kill(self) -> None:
        with self._lock, suppress(ProcessLookupError):
            self._killed = True
            os.killpg(self._anchor.pid, signal.SIGKILL)

    def __enter__(self) -> ChildProcesses:
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        with self._undo:
            # Children report a full disk in many ways, or not at all.
            elsewhere = re.match(f"cannot write to (?!{re.escape(str(self.folder.parent))}:)", str(error))
            if isinstance(error, Exception) and not elsewhere:
                disk = shutil.disk_usage(self.folder.parent)
                if disk.total and disk.free < _LEAST_ROOM:
                    raise SetupError(
                        f"no space is left in {self.folder.parent}, where the compilers work: {disk.free >> 10} KiB "
                        "is free. Free some room, or set TMPDIR to a larger folder. Finished kernels are kept. "
                        f"What failed: {str(error).partition('. ')[0][:300]}"
                    ) from error
