"""What a cache holds, and for whom."""

from dataclasses import dataclass
from pathlib import Path

from dgprecompile.cache.entries import Health
from dgprecompile.cache.files import size_of
from dgprecompile.cache.manifests import Manifest, NewerFormatError, sources_of
from dgprecompile.cache.store import Cache


@dataclass(frozen=True)
class Holdings:
    manifests: list[Manifest]
    unusable_manifests: dict[Path, Exception]
    health: dict[str, Health]  # of every entry that is there, or that a manifest names
    unclaimed: list[str]  # entries that no manifest names
    size: int

    def count(self, *states: str) -> int:
        return sum(health.state in states for health in self.health.values())

    def damaged_manifests(self) -> int:
        return sum(not isinstance(problem, NewerFormatError) for problem in self.unusable_manifests.values())


def holdings(cache: Cache) -> Holdings:
    manifests, unusable = cache.manifests()
    claimed = sources_of(manifests)
    present = cache.reachable_names()
    health = cache.inspect({**dict.fromkeys(present), **claimed})
    size = sum(size_of(cache.locate(entry)) for entry in present)
    return Holdings(manifests, unusable, health, [entry for entry in present if entry not in claimed], size)
