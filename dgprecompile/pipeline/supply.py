"""Gets each kernel that discovery finds into the cache, in the cheapest way that there is."""

from __future__ import annotations

from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from dgprecompile.cache import entries
from dgprecompile.cache.writer import Writer
from dgprecompile.compiler.builder import Builder
from dgprecompile.compiler.head_start import likely_batches
from dgprecompile.compiler.identity import Identity
from dgprecompile.core.kernels import Kernel
from dgprecompile.core.warmup import Shape
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.host.stack import Stack
from dgprecompile.host.toolchain import Toolchain
from dgprecompile.pipeline.options import Options
from dgprecompile.pipeline.reusing import Reuse
from dgprecompile.pipeline.sharing import fetch_entry

_LOOKS_AT_ONCE = 16


class Supply:
    """A context manager. Leaving it waits for every kernel."""

    def __init__(self, writer: Writer, children: ChildProcesses, toolchain: Toolchain, options: Options) -> None:
        self._writer, self._options, self._jobs = writer, options, options.jobs or 1
        # The monitor of `run` should hear of each kernel by name.
        self._batch = options.batch and not toolchain.monitored
        self._reuse = reuse = Reuse(writer, Identity(toolchain, children.environment), options.remote)
        how = self._jobs, self._batch, options.progress, options.slots
        self._builder = Builder(children, toolchain.nvcc, self._publish, *how, reuse.by_ptx)
        self._pool, self._looks = ThreadPoolExecutor(_LOOKS_AT_ONCE), list[Future[None]]()
        self._seen: set[str] = set()
        self.repaired: set[str] = set()
        self.fetched: set[str] = set()
        self.reused, self.pointers = reuse.reused, reuse.pointers

    @property
    def compiled(self) -> set[str]:
        return self._builder.compiled - self.reused

    def expect(self, stack: Stack, shapes: Collection[Shape]) -> None:
        """Start on the usual headers, unless the code may well be there already under other keys."""
        if self._jobs > 1 and any(shape.kind in ("normal", "contiguous", "masked") for shape in shapes):
            manifests = self._writer.cache.manifests()[0]
            earlier = [
                m for m in manifests if m.fingerprint != stack.fingerprint and m.fingerprint.gpu == stack.gpu.spec
            ]
            if not self._options.remote and not any(found.shape in shapes for m in earlier for found in m.maps):
                for key in likely_batches(stack)[: self._jobs - 1]:  # one core imports torch
                    self._builder.expect(key)

    def add(self, kernel: Kernel) -> None:
        health = entries.inspect(self._writer.cache.locate(kernel.entry), kernel.source_digest)
        if health.usable or not self._options.owns(kernel.source_digest) or kernel.entry in self._seen:
            return
        self._seen.add(kernel.entry)
        self.repaired.update([kernel.entry] if health.state == "corrupt" else [])
        if self._options.remote:  # discovery must not wait for the network
            self._looks.append(self._pool.submit(self._find_or_compile, kernel))
        else:
            self._find_or_compile(kernel)

    def _find_or_compile(self, kernel: Kernel) -> None:
        remote = self._options.remote
        if files := remote and fetch_entry(remote, kernel.entry, kernel.source_digest):
            self._writer.publish(kernel.entry, files)
            self.fetched.add(kernel.entry)
        elif cubin := self._batch and self._reuse.by_source(kernel):
            self._publish(kernel, cubin)
        else:
            self._builder.add(kernel)

    def _publish(self, kernel: Kernel, cubin: bytes) -> None:
        if self._writer.publish(kernel.entry, entries.files_of(kernel, cubin)):
            self._reuse.note(kernel, cubin)

    def __enter__(self) -> Supply:
        self._exits = ExitStack()
        self._exits.enter_context(self._builder)
        self._exits.push(self._end_looks)
        return self

    def _end_looks(self, _: object, error: BaseException | None, traceback: object) -> None:
        self._pool.shutdown(cancel_futures=error is not None)
        for look in () if error else self._looks:
            look.result()

    def __exit__(self, *failure: Any) -> None:
        self._exits.__exit__(*failure)
