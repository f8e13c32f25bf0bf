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
from dgprecompile.compiler.steps import Steps
from dgprecompile.core.deep_gemm_layouts import layout_of
from dgprecompile.core.kernels import Kernel
from dgprecompile.host.processes import ChildProcesses

# Includes, then plain C++: with no directive, string or comment, the preprocessor has nothing to do there.
_SOURCE = re.compile(rb"(?P<head>(?:[ \t]*(?://[^\n\\]*|#include <[^>\n]+>)?\n)*)(?P<body>[^#\"'/\\]*)")

# Line tables name the source file and its lines, and DeepGEMM reads what a verbose ptxas prints.
_NOT_BATCHED = re.compile(r"-lineinfo|--generate-line-info|^-G$|--device-debug|--verbose|--warn-")

# Each compiler soon ends, so memory that it returns to the system only costs page faults. The first
# variable is for cicc's allocator, jemalloc, and the second for ptxas's.
_ALLOCATORS = {
    "MALLOC_CONF": "dirty_decay_ms:-1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=33554432:glibc.malloc.mmap_threshold=33554432",
}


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
    """The kernel's source after its includes."""
    parts = _SOURCE.fullmatch(kernel.source)
    assert parts is not None
    return parts["body"]


def merged_template(kernel: Kernel) -> bytes | None:
    return ptx.merged_template(body_of(kernel), layout_of(kernel.entry))


class Batch:
    """A cicc process that has parsed a set of headers, and forks to compile kernels that use them."""

    def __init__(self, children: ChildProcesses, steps: Steps, preload: Path, folder: Path) -> None:
        """Start cicc, and wait until it has parsed the includes, which `folder` holds as kernel.cu."""
        self._children, self._folder, self._assemble = children, folder, steps.assemble
        self._variables = {**steps.variables, **_ALLOCATORS, "LD_PRELOAD": str(preload)}
        self._numbers = count(1)
        self._lock = threading.Lock()
        self._jobs: dict[int, Future[int]] = {}
        (folder / steps.text).touch()  # cicc looks at it before opening it
        quiet = {"shell": True, "cwd": folder, "stderr": subprocess.DEVNULL}
        self._channel, theirs = socket.socketpair()
        with theirs, children.start(steps.preprocess, steps.variables, stdout=subprocess.PIPE, **quiet) as preprocessor:
            self._process = children.start(
                steps.front_end,
                {**self._variables, "DGPRECOMPILE_FORK_FD": str(theirs.fileno())},
                stdin=preprocessor.stdout,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                **quiet,
            )
        self._replies = self._channel.makefile("rb")
        self._alive = self._replies.readline() == b"ready\n" and preprocessor.returncode == 0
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
        """Compile one kernel, or several of one `merged_template`, to a PTX module each. None on failure."""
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

    def to_cubin(self, module: str) -> bytes | None:
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            Path(folder, "kernel.ptx").write_text(module)
            status, _ = self._children.run(self._assemble, env=self._variables, shell=True, cwd=folder)
            cubin = Path(folder, "kernel.cubin")
            return cubin.read_bytes() if status == 0 and cubin.is_file() else None

    def close(self) -> None:
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        self._listener.join()
        self._replies.close()
        self._channel.close()
        self._process.wait()
