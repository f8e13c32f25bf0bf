"""Compiles kernels that share their flags and headers from one parse of those headers.

fork_server.c says how. Whatever goes wrong here, the caller falls back to DeepGEMM's own command.
"""

import re
import shutil
import socket
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from dgprecompile.compiler import ptx
from dgprecompile.core.jits import jit_of
from dgprecompile.core.kernels import Kernel
from dgprecompile.host.processes import ChildProcesses

# Includes, then plain C++: with no directive, string or comment, the preprocessor has nothing to do there.
_SOURCE = re.compile(rb"(?P<head>(?:[ \t]*(?://[^\n\\]*|#include <[^>\n]+>)?\n)*)(?P<body>[^#\"'/\\]*)")

# Line tables name the source file and its lines, and DeepGEMM reads what a verbose ptxas prints.
_NOT_BATCHED = re.compile(r"-lineinfo|--generate-line-info|^-G$|--device-debug|--verbose|--warn-")


class BatchKey(NamedTuple):
    arguments: tuple[str, ...]
    includes: bytes


def batch_key(kernel: Kernel) -> BatchKey | None:
    """What the kernels of a batch have in common; None for one that must be compiled singly."""
    parts = _SOURCE.fullmatch(kernel.source)
    if parts is None or any(_NOT_BATCHED.search(argument) for argument in kernel.arguments):
        return None
    return BatchKey(kernel.arguments, b"".join(re.findall(rb"(?m)^[ \t]*#include .*\n", parts["head"])))


def body_of(kernel: Kernel) -> bytes:
    """What follows the includes."""
    parts = _SOURCE.fullmatch(kernel.source)
    assert parts is not None
    return parts["body"]


def merged_template(kernel: Kernel) -> bytes | None:
    return ptx.merged_template(body_of(kernel), jit_of(kernel.entry))


class Batch:
    """One nvcc, stopped at the end of the headers. The constructor returns when it has got there."""

    def __init__(self, children: ChildProcesses, nvcc: str, fork_server: Path, key: BatchKey) -> None:
        self._children, self._nvcc = children, nvcc
        self._folder = Path(tempfile.mkdtemp(prefix="batch-", dir=children.folder))
        self._numbers = count(1)
        self._lock = threading.Lock()
        self._jobs: dict[int, Future[int]] = {}
        (self._folder / "kernel.cu").write_bytes(key.includes)
        self._channel, theirs = socket.socketpair()
        with theirs:
            # --keep gives cicc's files relative names, so each forked child writes to its own folder.
            self._process = children.start(
                [nvcc, *key.arguments, "--keep"],
                {"LD_PRELOAD": str(fork_server), "DGPRECOMPILE_FORK_FD": str(theirs.fileno())},
                cwd=self._folder,
                pass_fds=[theirs.fileno()],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        self._replies = self._channel.makefile("rb")
        self._alive = self._replies.readline() == b"ready\n"
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        with suppress(OSError):
            for line in self._replies:
                number, status = map(int, line.split())
                with self._lock:
                    self._jobs.pop(number).set_result(status)
        with self._lock:
            self._alive = False
            for job in self._jobs.values():
                job.set_result(-1)

    def to_ptx(self, kernels: Sequence[Kernel]) -> list[str] | None:
        """Run the rest of cicc: for one kernel, or for several of one `merged_template`."""
        body = body_of(kernels[0]) if len(kernels) == 1 else ptx.merge([body_of(kernel) for kernel in kernels])
        line = kernels[0].source.count(b"\n") - body_of(kernels[0]).count(b"\n") + 1
        job: Future[int] = Future()
        with self._lock:
            if not self._alive:
                return None
            number = next(self._numbers)
            folder = self._folder / str(number)
            folder.mkdir()
            (folder / "body.ii").write_bytes(b'# %d "kernel.cu"\n' % line + body)
            self._jobs[number] = job
            with suppress(OSError):  # the listener reports a server that is gone
                self._channel.sendall(b"%d\n" % number)
        try:
            if job.result() != 0:
                return None
            module_id = (folder / "kernel.module_id").read_text().strip()
            text = ptx.with_fixed_names((folder / "kernel.ptx").read_text(), module_id)
        except OSError:
            return None
        finally:
            shutil.rmtree(folder)
        return [text] if len(kernels) == 1 else ptx.split(text, len(kernels))

    def to_cubin(self, kernel: Kernel, module: str) -> bytes | None:
        """nvcc itself turns DeepGEMM's flags into ptxas's."""
        arguments = ["kernel.ptx" if argument == "kernel.cu" else argument for argument in kernel.arguments]
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            Path(folder, "kernel.ptx").write_text(module)
            status, _ = self._children.run([self._nvcc, *arguments], cwd=folder)
            cubin = Path(folder, "kernel.cubin")
            return cubin.read_bytes() if status == 0 and cubin.is_file() else None

    def close(self) -> None:
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        self._listener.join()
        self._replies.close()
        self._channel.close()
        self._process.wait()
