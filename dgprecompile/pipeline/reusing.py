"""Finds a kernel's machine code under another of DeepGEMM's keys, here or in the store."""

from dgprecompile.cache import index
from dgprecompile.cache.index import Pointer
from dgprecompile.cache.remote import Remote
from dgprecompile.cache.writer import Writer
from dgprecompile.compiler.identity import Identity
from dgprecompile.core.kernels import Kernel
from dgprecompile.pipeline.sharing import fetch_entry


class Reuse:
    """Thread-safe, for one bake."""

    def __init__(self, writer: Writer, identity: Identity, remote: Remote | None) -> None:
        self._writer, self._identity, self._remote = writer, identity, remote
        # Reading the headers takes a moment, which a first bake can spend after its compilers have started.
        self._may_find = remote is not None or index.exists(writer.cache)
        self._ptx_keys: dict[str, str] = {}
        self.reused: set[str] = set()
        self.pointers: list[Pointer] = []

    def by_source(self, kernel: Kernel) -> bytes | None:
        return self._find(kernel, self._identity.of_source(kernel)) if self._may_find else None

    def by_ptx(self, kernel: Kernel, module: str) -> bytes | None:
        key = self._ptx_keys[kernel.entry] = self._identity.of_ptx(kernel, module)
        return self._find(kernel, key) if self._may_find else None

    def note(self, kernel: Kernel, cubin: bytes) -> None:
        """Of each kernel that has been published, whether it was compiled or found."""
        for key in filter(None, (self._identity.of_source(kernel), self._ptx_keys.get(kernel.entry))):
            self.pointers.append(pointer := Pointer.to(key, kernel.entry, cubin))
            self._writer.point(pointer)

    def _find(self, kernel: Kernel, key: str | None) -> bytes | None:
        cubin = key and (index.cubin_for(self._writer.cache, key) or self._in_the_store(key))
        self.reused.update([kernel.entry] if cubin else [])
        return cubin or None

    def _in_the_store(self, key: str) -> bytes | None:
        if self._remote is None:
            return None

        def follow(data: bytes) -> bytes:
            pointer = Pointer.from_bytes(key, data)
            files = self._remote and fetch_entry(self._remote, pointer.entry, None)
            return files["kernel.cubin"] if files and pointer.fits(files["kernel.cubin"]) else b""

        if cubin := self._remote.get(f"index/{key}", follow):
            return cubin
        self._remote.distrust(f"index/{key}")  # a racing writer has replaced its entry, or someone has deleted it
        return None
