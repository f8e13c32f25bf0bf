"""Gets each kernel that discovery finds into the cache, in the cheapest way that there is."""

from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from dgprecompile.cache import index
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

_LOOKS_AT_ONCE = 16


class KernelQueue:
    """Fetches, reuses or compiles each kernel that it is given."""

    def __init__(self, entries: Entries, writer: Writer, children: ChildProcesses, jobs: int) -> None:
        self._entries, self._writer, self._jobs = entries, writer, jobs
        options, toolchain = entries.options, entries.stack.toolchain
        # The monitor of `run` should hear of each kernel by name.
        self._batch = options.batch and not toolchain.monitored
        self._identity = Identity(toolchain, children.environment)
        # Reading the headers takes a moment, which a first bake can spend after its compilers have started.
        self._may_reuse = entries.shared is not None or index.exists(writer.cache)
        self._ptx_keys: dict[str, str] = {}
        self._reused: set[str] = set()
        how = jobs, self._batch, options.progress, options.slots
        self._builder = Builder(children, toolchain.nvcc, self._publish, *how, self._by_ptx)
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
            if cubin := self._batch and self._by_source(kernel):
                self._publish(kernel, cubin)
            else:
                self._builder.add(kernel)

    def _by_source(self, kernel: Kernel) -> bytes | None:
        return self._reuse(kernel, self._identity.of_source(kernel)) if self._may_reuse else None

    def _by_ptx(self, kernel: Kernel, module: str) -> bytes | None:
        key = self._ptx_keys[kernel.entry] = self._identity.of_ptx(kernel, module)
        return self._reuse(kernel, key) if self._may_reuse else None

    def _reuse(self, kernel: Kernel, key: str | None) -> bytes | None:
        """Find a kernel's machine code under another of DeepGEMM's keys, here or in the store."""
        shared = self._entries.shared
        cubin = key and (index.cubin_for(self._writer.cache, key) or (shared and shared.cubin_for(key)))
        self._reused.update([kernel.entry] if cubin else [])
        return cubin or None

    def _publish(self, kernel: Kernel, cubin: bytes) -> None:
        """Add a kernel to the cache and to its index, whether it was compiled or found."""
        if self._entries.add(self._writer, kernel.entry, kernel.source_digest, files_of(kernel, cubin)):
            for key in filter(None, (self._identity.of_source(kernel), self._ptx_keys.get(kernel.entry))):
                pointer = index.Pointer.to(key, kernel.entry, cubin, self._entries.build.digest)
                self._entries.baked.pointers.append(pointer)
                self._writer.write(self._writer.cache.index_folder / key, pointer.to_bytes())

    @contextmanager
    def running(self) -> Iterator[None]:
        """Take kernels while the block runs, and then wait for all of them."""
        with self._builder:
            try:
                yield
                for look in self._looks:
                    look.result()
            finally:
                self._pool.shutdown(cancel_futures=True)
        self._entries.baked.compiled |= self._builder.compiled - self._reused
        self._entries.baked.reused |= self._reused
