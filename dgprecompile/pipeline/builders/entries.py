"""Decides which of DeepGEMM's entries a bake has to add, and adds them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dgprecompile.cache.artifacts import Health, examine
from dgprecompile.cache.files import can_write
from dgprecompile.cache.index import Pointer
from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import Manifest
from dgprecompile.cache.writer import Writer
from dgprecompile.core import elf
from dgprecompile.core.warmup import Shape
from dgprecompile.host.build import Build
from dgprecompile.host.stack import Stack
from dgprecompile.pipeline.options import Options
from dgprecompile.pipeline.sharing import SharedEntries
from dgprecompile.pipeline.targets import Inspection


@dataclass
class Baked:
    """What a bake has done for DeepGEMM so far."""

    inspections: list[Inspection] = field(default_factory=list)
    rejected: dict[Shape, str] = field(default_factory=dict)  # what DeepGEMM cannot run; the inspections leave it out
    compiled: set[str] = field(default_factory=set)
    fetched: set[str] = field(default_factory=set)
    reused: set[str] = field(default_factory=set)
    repaired: set[str] = field(default_factory=set)
    adopted: set[str] = field(default_factory=set)
    pointers: list[Pointer] = field(default_factory=list)

    def manifests(self) -> list[Manifest]:
        return [manifest for found in self.inspections for manifest in found.manifests()]


class Entries:
    """Adds the entries of one stack to one cache. Thread-safe."""

    def __init__(self, cache: Cache, stack: Stack, options: Options, baked: Baked) -> None:
        self.cache, self.stack, self.options, self.baked = cache, stack, options, baked
        self.build = Build(stack)
        self.shared = SharedEntries(options.store, self.build) if options.store else None

    def lacks(self, entry: str, source: str, health: Health) -> bool:
        """Whether to add an entry: it is absent or damaged, or nothing proves that it is what we would build."""
        if not self.options.owns(source):
            return False
        if not health.usable or self.options.for_server:
            return not health.usable
        uploads = self.options.store and self.options.store.remote.may_write
        proven = self.shared.accepts(health) if uploads and self.shared else health.state == "sound"
        own = self.cache.own(entry)
        return not proven and self.cache.locate(entry) == own and all(map(can_write, (own.folder, own.folder.parent)))

    def lacking(self, found: Inspection) -> dict[str, str]:
        return {
            entry: source for entry, source in found.sources.items() if self.lacks(entry, source, found.health[entry])
        }

    def add(self, writer: Writer, entry: str, source: str, files: Mapping[str, bytes | Path]) -> bool:
        """Publish an entry, or seal the one that is there if it has the same machine code. True if it is new."""
        place = self.cache.own(entry)
        present = examine(place, {"kernel.cu": source})
        if present.usable and present.build != self.build.digest:
            cubin, theirs = files["kernel.cubin"], (place.folder / "kernel.cubin").read_bytes()
            if elf.machine_code(cubin if isinstance(cubin, bytes) else cubin.read_bytes()) == elf.machine_code(theirs):
                writer.seal(place, present.sums, self.build.digest)
                self.baked.adopted.update([entry] * (present.state == "unsealed"))
                return False
            writer.remove(place.folder, place.root)
        self.baked.repaired.update([entry] * (present.state in ("corrupt", "unsealed")))
        return writer.publish(place, files, self.build.digest)

    def fetch(self, writer: Writer, entry: str, source: str) -> bool:
        found = bool(self.shared and self.shared.fetch(entry, source, lambda f: self.add(writer, entry, source, f)))
        self.baked.fetched.update([entry] * found)
        return found
