"""`prune`, of a cache: chooses the records that go. The artifacts that only they list go with them."""

import os
from collections.abc import Mapping
from pathlib import Path

from dgprecompile.cache.artifacts import Artifact
from dgprecompile.cache.holdings import Holdings
from dgprecompile.cache.inventories import INVENTORIES, Inventory
from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import Manifest
from dgprecompile.cache.outcomes import Outcome
from dgprecompile.cache.prune import Leftover, Pruner
from dgprecompile.cache.rehearsals import REHEARSALS
from dgprecompile.cache.roots import roots_for
from dgprecompile.engines import ENGINES
from dgprecompile.host.library import package_folder
from dgprecompile.pipeline.folders import open_cache
from dgprecompile.pipeline.retirement import NOT_IN_THE_FILE, Deployed, Retirement
from dgprecompile.pipeline.sharing import shape_name
from dgprecompile.pipeline.survey import differences


def prune_cache(
    cache: Cache, retirement: Retirement, max_size: int | None, unused: bool, dry_run: bool
) -> tuple[list[Leftover], int]:
    """Prune a cache. Returns what was removed, or would be, and the bytes by which it is still over `max_size`."""
    excess = 0

    def retire(held: Holdings, sizes: Mapping[Artifact, int]) -> dict[Path, str]:
        nonlocal excess
        retired = _Records(held, retirement).retired()
        if max_size is not None:
            retired, excess = _fitted(held, retired, sizes, max_size)
        return retired

    engine = retirement.engine
    roots = [roots_for(ENGINES[engine], os.environ), *(found.roots for found in cache.kept(INVENTORIES))]
    # An inventory of format 1 left no note in the folders that it lists.
    usual = [open_cache(None, engine).root]
    pruner = Pruner(cache, {place for each in roots for place in each.items()}, usual)
    return pruner.prune(unused, dry_run, retire if retirement or max_size is not None else None), excess


class _Records:
    """Chooses the records to retire: manifests first. Inventories and outcomes name no stack, so they follow those."""

    def __init__(self, held: Holdings, retirement: Retirement) -> None:
        self._held, self._retirement = held, retirement
        retirement.require_names([record.deployment for record in held.records.values()])
        manifests = {path: found for path, found in held.records.items() if isinstance(found, Manifest)}
        rehearsed = bool(held.cache.files(REHEARSALS))
        deployed = {path: _deployed(found, rehearsed) for path, found in manifests.items()}
        self._manifests, needed = retirement.choose(deployed), retirement.needed(deployed)
        left = {path: found for path, found in manifests.items() if path not in self._manifests}
        self._gone = {(manifests[path].deployment, manifests[path].key): why for path, why in self._manifests.items()}
        self._left = {(found.deployment, found.key) for found in left.values()}
        self._spared = {found.deployment for path, found in left.items() if path not in needed}
        self._staying = {name for name, _ in self._left} | {name for each in retirement.wanted for name in each.names}

    def retired(self) -> dict[Path, str]:
        retired = dict(self._manifests)
        for path, found in self._held.records.items():
            if found.deployment in self._retirement.names:
                retired[path] = f"{found.deployment} is retired"
            elif isinstance(found, Inventory):
                retired[path] = self._why_inventory_goes(found)
            elif isinstance(found, Outcome) and (own := (found.deployment, found.manifest or "")) not in self._left:
                retired[path] = self._gone.get(own) or self._why_name_goes(found.deployment, found.engine)
        return {path: why for path, why in retired.items() if why}

    def _why_inventory_goes(self, found: Inventory) -> str:
        retirement, name = self._retirement, found.deployment
        on_record = {(each.deployment, each.key) for each in self._held.each(Inventory)}
        is_replaced = False
        for wanted in retirement.wanted:
            has_own = any((own, key) in on_record for own in wanted.names for key in wanted.inventories)
            if found.key in wanted.inventories and (name in wanted.names or not has_own):
                return ""
            is_replaced |= name in wanted.names and has_own and found.engine == wanted.engine
        if why := differences(found):
            return f"{name} cannot be hit ({why[0]})" if retirement.stale and found.engine == retirement.engine else ""
        if is_replaced and name not in self._spared:
            return f"{name} has changed since"
        return self._why_name_goes(name, found.engine) if package_folder(found.engine) else ""

    def _why_name_goes(self, name: str, engine: str) -> str:
        if name in self._staying:
            return ""
        unlisted = f"{name} {NOT_IN_THE_FILE}" if engine in self._retirement.engines else ""
        return next((why for (gone, _), why in self._gone.items() if gone == name), unlisted)


def _deployed(manifest: Manifest, rehearsed: bool) -> Deployed:
    shapes = {shape_name(each.shape): each.ms for each in manifest.maps}
    return Deployed(manifest.deployment, manifest.engine, manifest.fingerprint, shapes, rehearsed)


def _fitted(
    held: Holdings, retired: Mapping[Path, str], sizes: Mapping[Artifact, int], most: int
) -> tuple[dict[Path, str], int]:
    """Also retire whole deployments, the least recently baked first, until the rest fit. Gives the excess too."""
    retired, listed = dict(retired), held.needs(*held.records.values())

    def excess() -> int:
        needed = held.needs(*(found for path, found in held.records.items() if path not in retired))
        return max(0, sum(size for each, size in sizes.items() if each in needed or each not in listed) - most)

    own = [path for path in held.records if path not in retired and path.is_relative_to(held.cache.root)]
    own.sort(key=lambda path: (path.stat().st_mtime_ns, held.records[path].deployment))
    latest = {held.records[path].deployment: place for place, path in enumerate(own)}
    for name in sorted(latest, key=latest.__getitem__):
        if not excess():
            break
        retired |= {p: f"{name} is the least recently baked" for p in own if held.records[p].deployment == name}
    return retired, excess()
