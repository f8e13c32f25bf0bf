"""Finds a kernel's machine code under another of DeepGEMM's keys, here or in the store."""

from dgprecompile.cache import index
from dgprecompile.cache.index import Pointer
from dgprecompile.cache.writer import Writer
from dgprecompile.compiler.identity import Identity
from dgprecompile.core.kernels import Kernel
from dgprecompile.pipeline.sharing import SharedEntries


class Reuse:
    """Looks up and records machine code in the second index, for one bake. Thread-safe."""

    def __init__(self, writer: Writer, identity: Identity, shared: SharedEntries | None) -> None:
        self._writer, self._identity, self._shared = writer, identity, shared
        # Reading the headers takes a moment, which a first bake can spend after its compilers have started.
        self._may_find = shared is not None or index.exists(writer.cache)
        self._ptx_keys: dict[str, str] = {}
        self.reused: set[str] = set()
        self.pointers: list[Pointer] = []

    def by_source(self, kernel: Kernel) -> bytes | None:
        return self._find(kernel, self._identity.of_source(kernel)) if self._may_find else None

    def by_ptx(self, kernel: Kernel, module: str) -> bytes | None:
        key = self._ptx_keys[kernel.entry] = self._identity.of_ptx(kernel, module)
        return self._find(kernel, key) if self._may_find else None

    def note(self, kernel: Kernel, cubin: bytes, build: str) -> None:
        """Add a published kernel to the index, whether it was compiled or found."""
        for key in filter(None, (self._identity.of_source(kernel), self._ptx_keys.get(kernel.entry))):
            self.pointers.append(pointer := Pointer.to(key, kernel.entry, cubin, build))
            self._writer.point(pointer)

    def _find(self, kernel: Kernel, key: str | None) -> bytes | None:
        cubin = key and (index.cubin_for(self._writer.cache, key) or (self._shared and self._shared.cubin_for(key)))
        self.reused.update([kernel.entry] if cubin else [])
        return cubin or None
