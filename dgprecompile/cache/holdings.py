"""Reads all of a cache's records, and lists the artifacts that they need."""

from collections.abc import Container
from pathlib import Path
from typing import TypeVar

from dgprecompile.cache.artifacts import Artifact
from dgprecompile.cache.inventories import INVENTORIES, Inventory
from dgprecompile.cache.learned import LEARNED, Learned
from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import MANIFESTS, Manifest
from dgprecompile.cache.outcomes import OUTCOMES, Outcome
from dgprecompile.cache.rehearsals import REHEARSALS
from dgprecompile.core.rehearsal import Rehearsal

Record = Manifest | Inventory | Outcome
_T = TypeVar("_T", Manifest, Inventory, Outcome)


class Holdings:
    def __init__(self, cache: Cache) -> None:
        files: dict[Path, Record | Exception] = {
            **cache.files(MANIFESTS),
            **cache.files(INVENTORIES),
            **cache.files(LEARNED),
            **cache.files(OUTCOMES),
        }
        self.cache = cache
        self.records = {path: found for path, found in files.items() if not isinstance(found, Exception)}
        self.unusable = {path: found for path, found in files.items() if isinstance(found, Exception)}

    def each(self, kind: type[_T]) -> list[_T]:
        """The records of one kind. Several roots may have the same one."""
        found = [record for record in self.records.values() if isinstance(record, kind)]
        return [record for at, record in enumerate(found) if not self.cache.others or record not in found[:at]]

    def needs(self, *records: Record) -> dict[Artifact, dict[str, str]]:
        """The artifacts that these records list, each with the sums that its files must have."""
        needed: dict[Artifact, dict[str, str]] = {}
        for record in records:
            if isinstance(record, Manifest):
                needed |= {self.cache.locate(entry): {"kernel.cu": source} for entry, source in record.sources.items()}
            elif isinstance(record, Inventory):
                needed |= {artifact: {} for artifact in record.artifacts()}
            if isinstance(record, Learned):
                needed |= {self.cache.locate(entry): {"kernel.cu": source} for entry, source in record.entries.items()}
        return needed

    def unused_rehearsals(self, retired: Container[Path]) -> list[Path]:
        """The rehearsals that no remaining deployment uses; none if one of those has no bake on record to say so."""
        left = [record for path, record in self.records.items() if path not in retired]
        outcomes = [record for record in left if isinstance(record, Outcome)]
        for record in (record for record in left if not isinstance(record, Learned)):
            baked = [o.manifest for o in outcomes if o.deployment == record.deployment and o.state != "failed"]
            if not baked or (isinstance(record, Manifest) and record.key not in baked):
                return []
        used = {key for outcome in outcomes for key in outcome.rehearsals}
        kept = Cache(self.cache.root).files(REHEARSALS)
        return [path for path, found in kept.items() if isinstance(found, Rehearsal) and found.key not in used]

    def everything(self) -> dict[Artifact, dict[str, str]]:
        """The artifacts of every record, and the entries that none lists."""
        return {self.cache.locate(e): {} for e in self.cache.reachable_names()} | self.needs(*self.records.values())
