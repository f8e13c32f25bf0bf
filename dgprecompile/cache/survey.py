"""What a cache holds, and for whom."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dgprecompile.cache.entries import Health
from dgprecompile.cache.manifests import Manifest, sources_of
from dgprecompile.cache.store import Cache
from dgprecompile.engines.folders import usual_folders
from dgprecompile.errors import SetupError


@dataclass(frozen=True)
class Holdings:
    manifests: list[Manifest]
    unusable_manifests: dict[Path, Exception]
    health: dict[str, Health]  # of every entry that is there, or that a manifest names
    unclaimed: list[str]  # entries that no manifest names
    size: int

    def count(self, *states: str) -> int:
        return sum(health.state in states for health in self.health.values())


def holdings(cache: Cache) -> Holdings:
    manifests, unusable = cache.manifests()
    claimed = sources_of(manifests)
    present = cache.reachable_names()
    health = cache.inspect({**dict.fromkeys(present), **claimed})
    size = 0
    for entry in present:
        with suppress(OSError):
            size += sum(file.stat().st_size for file in cache.locate(entry).iterdir())
    return Holdings(manifests, unusable, health, [entry for entry in present if entry not in claimed], size)


def caches_elsewhere(cache: Cache) -> list[str]:
    """Filled caches in the folders that other engines and versions use."""
    found = []
    for folder, reader in usual_folders().items():
        with suppress(SetupError):
            if folder.resolve() != cache.root.resolve() and (count := len(Cache(folder).entry_names())):
                found.append(f"{folder}, the folder of {reader}, holds {count} kernels")
    return found
