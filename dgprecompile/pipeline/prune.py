"""`prune`, of a cache or a store: chooses the records that go, and with them the artifacts that only they list."""

import os
import time
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

from dgprecompile.cache.artifacts import Artifact
from dgprecompile.cache.files import explained, size_of
from dgprecompile.cache.holdings import Holdings
from dgprecompile.cache.index import Pointer
from dgprecompile.cache.inventories import INVENTORIES, Inventory
from dgprecompile.cache.learned import INVENTORY_KINDS, LEARNED
from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import Manifest
from dgprecompile.cache.outcomes import Outcome
from dgprecompile.cache.prune import Leftover, Pruner
from dgprecompile.cache.records import NewerFormatError
from dgprecompile.cache.rehearsals import REHEARSALS
from dgprecompile.cache.roots import roots_for
from dgprecompile.cache.store import PRUNE_SECONDS, Store, Upload
from dgprecompile.cache.tables import TABLES
from dgprecompile.core.errors import BakeError, InputError
from dgprecompile.core.warmup import MSet
from dgprecompile.engines import ENGINES
from dgprecompile.host.library import package_folder
from dgprecompile.pipeline import tables
from dgprecompile.pipeline.folders import open_cache
from dgprecompile.pipeline.retirement import NOT_IN_THE_FILE, Deployed, Retirement
from dgprecompile.pipeline.sharing import shape_name, stored_inventory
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
    listing = [found for kind in INVENTORY_KINDS for found in cache.kept(kind)]
    roots = [roots_for(ENGINES[engine], os.environ), *(found.roots for found in listing)]
    # An inventory of format 1 left no note in the folders that it lists.
    usual = [open_cache(None, engine).root]
    pruner = Pruner(cache, {place for each in roots for place in each.items()}, usual)
    leftovers = pruner.prune(unused, dry_run, retire if retirement or max_size is not None else None)
    for path, table in cache.files(TABLES).items():
        if why := retirement.why_table_goes(path.stem, table):
            leftovers.append(Leftover(path, why, size_of(path)))
            if not dry_run:
                with explained(path.parent):
                    path.unlink(missing_ok=True)
    return leftovers, excess


class _Records:
    """Chooses the records to retire: manifests first. Inventories and outcomes name no stack, so they follow those."""

    def __init__(self, held: Holdings, retirement: Retirement) -> None:
        self._held, self._retirement = held, retirement
        tuned = [path.stem for path in held.cache.files(TABLES)]
        retirement.require_names([*(record.deployment for record in held.records.values()), *tuned])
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
        on_record = {(each.deployment, each.key) for each in self._held.cache.kept(INVENTORIES)}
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


def prune_store(store: Store, retirement: Retirement, hours: float, dry_run: bool) -> tuple[list[Leftover], int]:
    """Prune a store. Returns what was removed, or would be, and how many objects stay only because they are recent."""
    if dry_run:
        return _spare_objects(store, retirement, hours)
    store.listing("pruning")  # a mistyped folder is not made
    if not store.remote.may_write:
        raise InputError(f"DGPRECOMPILE_REMOTE_READ_ONLY is set, so {store.remote} is not pruned. Unset it.")
    with store.pruning() as delete:
        spare, recent = _spare_objects(store, retirement, hours)
        names = [str(leftover.path) for leftover in spare]
        for records in (True, False):  # first, so that none is left that promises what has gone
            store.each(delete, [name for name in names if name.startswith("deployments/") == records])
    return spare, recent


def _spare_objects(store: Store, retirement: Retirement, hours: float) -> tuple[list[Leftover], int]:
    # In this order: whoever wrote an object that we see had written its record before.
    stored, (uploads, unusable) = store.listing(), store.uploads()
    tuned = tables.names_in(stored)
    retired = _retired_uploads(retirement, uploads, unusable, tuned)
    readable = tables.stored(store, tuned) if retirement.stale else {}
    fates = {f"{TABLES.folder}/{name}": retirement.why_table_goes(name, readable.get(name)) for name in tuned}
    retired |= {name: why for name, why in fates.items() if why}
    ages = {name: time.time() - found.time for name, found in stored.items()}
    # A mark, or a file on its way into a folder, is in use however young the user lets things go.
    in_use = {name for name in stored if name.startswith("pruning/") or "/." in name}
    in_use = {name for name in in_use if ages[name] < PRUNE_SECONDS}
    recent = {name for name in (*stored, *uploads) if ages.get(name, 0) < hours * 3600 or name not in stored}
    recent |= _needed_objects(store, {name: uploads[name] for name in retired.keys() & uploads.keys() & recent})
    needed = _needed_objects(store, {name: upload for name, upload in uploads.items() if name not in retired})
    needed |= fates.keys() - retired.keys()
    unneeded = {name for name in stored.keys() - needed - in_use if not name.startswith("index/")}
    spare = {name: retired.get(name, "no deployment needs it") for name in unneeded - recent}
    if spare:
        pointers = [name for name in stored.keys() - recent - in_use if name.startswith("index/")]
        dangling = store.each(partial(_dangles, store, stored.keys() - spare.keys()), pointers)
        spare |= {name: "its entry has gone" for name, gone in zip(pointers, dangling, strict=True) if gone}
    if store.remote.failure:  # what could not be read may have listed any of them
        raise store.remote.error()
    leftovers = [Leftover(Path(name), why, stored[name].size) for name, why in sorted(spare.items())]
    return leftovers, len(unneeded & recent)


def _retired_uploads(
    retirement: Retirement, uploads: Mapping[str, Upload], unusable: Mapping[str, ValueError], tuned: Collection[str]
) -> dict[str, str]:
    retirement.require_names([*(upload.deployment for upload in uploads.values()), *unusable, *tuned])
    for name, problem in unusable.items():
        if name not in retirement.names:
            remedy = f" Bake its deployment again, or give --retire {name} if its kernels may go."
            remedy *= not isinstance(problem, NewerFormatError)
            raise BakeError(f"cannot tell which kernels are needed: the record {name} {problem}.{remedy}")
    chosen = retirement.choose({name: _uploaded(upload) for name, upload in uploads.items()})
    return chosen | dict.fromkeys(unusable, "a record that cannot be read is retired")


def _uploaded(upload: Upload) -> Deployed:
    return Deployed(
        upload.deployment,
        upload.engine,
        upload.fingerprint,
        {shape: MSet.parse(ms) for shape, ms in upload.shapes.items()},
        bool(upload.packages),
        upload.build,
        upload.packages,
        [name.removeprefix("jits/") for name in upload.objects if name.startswith("jits/")],
        next((name.partition("/")[2][:32] for name in upload.objects if name.startswith(f"{LEARNED.folder}/")), ""),
    )


def _needed_objects(store: Store, uploads: Mapping[str, Upload]) -> set[str]:
    """The records and their objects. Another bake may since have replaced an inventory by one of its own artifacts."""
    names = {name for record, upload in uploads.items() for name in (record, *upload.objects)}
    inventories = store.each(partial(stored_inventory, store), [name for name in names if name.startswith("jits/")])
    return names | {name for found in inventories if found for name, _ in found.objects.values()}


def _dangles(store: Store, left: Collection[str], name: str) -> bool:
    found = store.read(name, lambda file: Pointer.from_bytes(name.partition("/")[2], file.read_bytes()), older=None)
    return found is None or f"entries/{found.entry}.{found.build}" not in left
