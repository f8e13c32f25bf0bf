"""Gets each kernel that discovery finds into the cache, in the cheapest way that there is."""

from __future__ import annotations

from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from dgprecompile.cache.artifacts import examine
from dgprecompile.cache.manifests import MANIFESTS
from dgprecompile.cache.writer import Writer
from dgprecompile.compiler.builder import Builder
from dgprecompile.compiler.head_start import likely_batches
from dgprecompile.compiler.identity import Identity
from dgprecompile.core.kernels import Kernel
from dgprecompile.core.warmup import Shape
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.host.stack import Stack
from dgprecompile.jits.deep_gemm import files_of
from dgprecompile.pipeline.builders.entries import Entries
from dgprecompile.pipeline.builders.reuse import Reuse

_LOOKS_AT_ONCE = 16


class KernelQueue:
    """Fetches, reuses or compiles each kernel that it is given. Leaving its `with` block waits for all."""

    def __init__(self, entries: Entries, writer: Writer, children: ChildProcesses, jobs: int) -> None:
        self._entries, self._writer, self._jobs = entries, writer, jobs
        options, toolchain = entries.options, entries.stack.toolchain
        # The monitor of `run` should hear of each kernel by name.
        self._batch = options.batch and not toolchain.monitored
        self._reuse = Reuse(writer, Identity(toolchain, children.environment), entries.shared)
        how = jobs, self._batch, options.progress, options.slots
        self._builder = Builder(children, toolchain.nvcc, self._publish, *how, self._reuse.by_ptx)
        self._pool, self._looks = ThreadPoolExecutor(_LOOKS_AT_ONCE), list[Future[None]]()
        self._seen: set[str] = set()

    def expect(self, stack: Stack, shapes: Collection[Shape]) -> None:
        """Start parsing the usual headers, unless the code may well be there already under other keys."""
        if self._jobs > 1 and any(shape.kind in ("normal", "contiguous", "masked") for shape in shapes):
            manifests = self._writer.cache.kept(MANIFESTS)
            earlier = [
                m for m in manifests if m.fingerprint != stack.fingerprint and m.fingerprint.gpu == stack.gpu.spec
            ]
            if not self._entries.shared and not any(found.shape in shapes for m in earlier for found in m.maps):
                for key in likely_batches(stack)[: self._jobs - 1]:  # one core imports torch
                    self._builder.expect(key)

    def add(self, kernel: Kernel) -> None:
        health = examine(self._writer.cache.locate(kernel.entry), {"kernel.cu": kernel.source_digest})
        if kernel.entry not in self._seen and self._entries.lacks(kernel.entry, kernel.source_digest, health):
            self._seen.add(kernel.entry)
            if self._entries.shared:  # discovery must not wait for the network
                self._looks.append(self._pool.submit(self._find_or_compile, kernel))
            else:
                self._find_or_compile(kernel)

    def _find_or_compile(self, kernel: Kernel) -> None:
        if not self._entries.fetch(self._writer, kernel.entry, kernel.source_digest):
            if cubin := self._batch and self._reuse.by_source(kernel):
                self._publish(kernel, cubin)
            else:
                self._builder.add(kernel)

    def _publish(self, kernel: Kernel, cubin: bytes) -> None:
        if self._entries.add(self._writer, kernel.entry, kernel.source_digest, files_of(kernel, cubin)):
            self._reuse.note(kernel, cubin, self._entries.build)

    def __enter__(self) -> KernelQueue:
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
        baked = self._entries.baked
        baked.compiled |= self._builder.compiled - self._reuse.reused
        baked.reused |= self._reuse.reused
        baked.pointers += self._reuse.pointers
