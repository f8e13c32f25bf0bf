"""Fetches a deployment's kernels and records from the store, and uploads them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from dgprecompile.cache.artifacts import Artifact, Health, examine
from dgprecompile.cache.files import size_of
from dgprecompile.cache.index import Pointer
from dgprecompile.cache.inventories import INVENTORIES, Inventory
from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import MANIFESTS, Manifest, key_for, sources_of
from dgprecompile.cache.records import Kind
from dgprecompile.cache.rehearsals import REHEARSALS
from dgprecompile.cache.writer import Writer
from dgprecompile.core.fingerprint import digest
from dgprecompile.core.kernels import KernelMap
from dgprecompile.core.plan import Plan
from dgprecompile.core.rehearsal import Rehearsal
from dgprecompile.core.warmup import MSet, Shape
from dgprecompile.engines import find_stack
from dgprecompile.host.build import Build
from dgprecompile.host.stack import Stack
from dgprecompile.pipeline.options import Options
from dgprecompile.pipeline.targets import Inspection
from dgprecompile.rehearsal.request import installed

if TYPE_CHECKING:
    from dgprecompile.cache.archive import Contents
    from dgprecompile.cache.store import Maker, Store

_T = TypeVar("_T")


def _only(found: Iterable[_T]) -> _T:
    """The only item. Raises ValueError unless an object holds exactly one of what its name promises."""
    [one] = found
    return one


def _files(contents: Contents, jit: str, key: str, expected: Mapping[str, str] = {}) -> dict[str, Path]:
    found, health = _only((a, h) for a, h in contents.artifacts.items() if (a.jit, a.key) == (jit, key))
    if health.state != "sound" or not expected.items() <= health.sums.items():
        raise ValueError
    return {name: found.folder / name for name in health.sums}


class SharedEntries:
    """The entries in a store that match what one stack would have compiled itself."""

    def __init__(self, store: Store, build: Build) -> None:
        self.store, self._build = store, build

    def name(self, entry: str) -> str:
        return f"entries/{entry}.{self._build.digest}"

    def accepts(self, health: Health) -> bool:
        """Whether an entry that is here may be uploaded."""
        ours = self._build
        return health.state == "sound" and (health.build == ours.digest if health.build else ours.is_plain)

    def has(self, entry: str) -> bool:
        name = self.name(entry)
        return self.store.has(name) or bool(self._build.is_plain and self.store.remote.exists(f"v1/entries/{entry}"))

    def fetch(self, entry: str, source: str, take: Callable[[dict[str, Path]], object]) -> bool:
        """Hand an entry's files to `take`, if the store has them."""

        def checked(contents: Contents) -> bool:
            take(_files(contents, "deep_gemm", f"cache/{entry}", {"kernel.cu": source}))
            return True

        older = f"entries/{entry}" if self._build.is_plain else None
        return bool(self.store.fetch(self.name(entry), checked, older=older))

    def cubin_for(self, key: str) -> bytes | None:
        """The cubin that the store's index has for `key`. That holds the flags and headers, so any build will do."""
        if pointer := self.store.read(f"index/{key}", lambda file: Pointer.from_bytes(key, file.read_bytes())):
            entry = pointer.entry

            def take(contents: Contents) -> bytes:
                return _files(contents, "deep_gemm", f"cache/{entry}")["kernel.cubin"].read_bytes()

            cubin = self.store.fetch(f"entries/{entry}.{pointer.build}", take, older=f"entries/{entry}")
            if cubin and pointer.fits(cubin):
                return cubin
        self.store.distrust(f"index/{key}")  # a racing writer has replaced its entry, or a prune has deleted it
        return None


def fetch_maps(store: Store, found: Inspection) -> dict[Shape, KernelMap]:
    """The target's maps, with what other nodes have discovered."""
    fingerprint, maps = found.target.stack.fingerprint, dict(found.maps)

    def fetch(request: tuple[Shape, MSet]) -> KernelMap | None:
        def take(contents: Contents) -> KernelMap:
            manifest = _only(each for each in contents.of(MANIFESTS) if each.fingerprint == fingerprint)
            return _only(kernels for kernels in manifest.maps if (kernels.shape, kernels.ms) == request)

        return store.fetch(f"shapes/{key_for(fingerprint, dict([request]))}", take)

    requests = dict.fromkeys(request for plan in found.target.plans for request in plan.requests.items())
    for kernels in filter(None, store.each(fetch, [(shape, ms) for shape, ms in requests if ms - maps[shape].ms])):
        maps[kernels.shape] |= kernels
    return maps


def fetch_rehearsal(store: Store | None, key: str) -> list[Rehearsal]:
    def take(contents: Contents) -> list[Rehearsal]:
        return [_only(found for found in contents.of(REHEARSALS) if key in (found.key, found.server))]

    return (store and store.fetch(f"rehearsals/{key}", take)) or []


def _object_of(artifact: Artifact, health: Health) -> str:
    return f"artifacts/{digest([artifact.jit, artifact.key, health.state, health.sums])[:40]}"


def fetch_inventory(store: Store, writer: Writer, key: str, roots: Mapping[str, Path]) -> Inventory | None:
    """An inventory, once those of its artifacts that are lacking here have been fetched too."""

    def take(contents: Contents) -> Inventory:
        inventory = _only(found for found in contents.of(INVENTORIES) if found.key == key)
        for artifact in inventory.artifacts(roots) if not inventory.objects else ():  # format 1 holds them itself
            _publish(writer, artifact, contents)
        return inventory

    if inventory := store.fetch(f"jits/{key}", take):
        fetch_artifacts(store, writer, inventory, roots)
    return inventory


def fetch_artifacts(
    store: Store, writer: Writer, inventory: Inventory, roots: Mapping[str, Path], only_lacking: bool = False
) -> None:
    """Fetch those of a stored inventory's artifacts that are lacking here, or that differ."""

    def fetch(artifact: Artifact) -> None:
        (name, size), health = inventory.objects[f"{artifact.jit}/{artifact.key}"], examine(artifact)
        if name != _object_of(artifact, health) and not (only_lacking and health.state == "sound"):
            store.fetch(name, partial(_publish, writer, artifact), size + size // 100 + (1 << 20), older=None)

    store.each(fetch, inventory.artifacts(roots) if inventory.objects else ())


def _publish(writer: Writer, artifact: Artifact, contents: Contents) -> None:
    writer.publish(artifact, _files(contents, artifact.jit, artifact.key))


def as_contents(kind: Kind[Any], record: object) -> Contents:
    from dgprecompile.cache.archive import Contents

    return Contents(records=[(kind, record)])


def packed(artifact: Artifact, accepts: Callable[[Health], bool]) -> Contents | None:
    from dgprecompile.cache.archive import Contents

    return Contents({artifact: health}) if accepts(health := examine(artifact)) else None


def shape_name(shape: Shape) -> str:
    return json.dumps(shape.to_json(), sort_keys=True)


def push(
    options: Options,
    cache: Cache,
    plan: Plan,
    found: Inspection | None,
    pointers: Iterable[Pointer] = (),
    inventory: Inventory | None = None,
) -> set[str]:
    """Put a deployment on record in the store, and upload what that lacks of it. Returns the entries that went."""
    from dgprecompile.cache.store import Upload

    store = options.store
    if store is None or not store.remote.may_write:
        return set()
    stack = find_stack(plan.engine, plan.gpu, plan.stack_variables)
    shared, known = SharedEntries(store, build := Build(stack)), found.maps if found else {}
    maps = [known[shape].within(ms) for shape, ms in plan.requests.items() if shape in known]
    sources = sources_of([*maps, *plan.fixed.values()])
    objects: dict[str, Maker] = {
        shared.name(entry): partial(packed, cache.locate(entry), shared.accepts)
        for entry, source in sources.items()
        if options.owns(source)
    }
    objects |= _shapes(stack, plan.engine, maps) | _rehearsals(store, plan)
    asked_for = [*objects, f"jits/{inventory.key}"] if inventory else objects
    if options.for_server and not any(map(store.missed, asked_for)):
        return set()  # it has nothing to add, so it does not wait
    needed = {*objects, *map(shared.name, sources)}
    if inventory:
        needed |= _add_inventory(store, inventory, objects)
    objects |= {f"index/{pointer.key}": pointer.to_bytes for pointer in pointers if pointer.entry in sources}
    shapes = {shape_name(shape): str(ms) for shape, ms in plan.requests.items()}
    packages = installed() if plan.rehearsals else {}
    upload = Upload(plan.title, plan.engine, stack.fingerprint, build.digest, shapes, sorted(needed), packages)
    written = store.push(upload, objects) if needed else set()
    return {entry for entry in sources if shared.name(entry) in written}


def _shapes(stack: Stack, engine: str, maps: Iterable[KernelMap]) -> dict[str, Maker]:
    manifests = (Manifest(stack.fingerprint, "", engine, (kernels,)) for kernels in maps if kernels.exact)
    return {f"shapes/{manifest.key}": partial(as_contents, MANIFESTS, manifest) for manifest in manifests}


def _rehearsals(store: Store, plan: Plan) -> dict[str, Maker]:
    """Each rehearsal under both its names. One that is new to the store replaces what a live server finds there."""
    objects: dict[str, Maker] = {}
    for rehearsal in plan.rehearsals:
        if not rehearsal.failure:
            own, servers = f"rehearsals/{rehearsal.key}", f"rehearsals/{rehearsal.server}"
            objects[own] = objects[servers] = partial(as_contents, REHEARSALS, rehearsal)
            if store.missed(own):
                store.distrust(servers)
    return objects


def stored_inventory(store: Store, name: str) -> Inventory | None:
    return store.fetch(name, lambda contents: _only(contents.of(INVENTORIES)), older=None)


def objects_of(inventory: Inventory) -> tuple[dict[str, Maker], dict[str, list[Any]]]:
    """The objects of an inventory's artifacts, and the `objects` with which it names them in a store."""
    makers: dict[str, Maker] = {}
    listed = {}
    for artifact in inventory.artifacts():
        health = examine(artifact)
        own, size = _object_of(artifact, health), sum(size_of(artifact.folder / file) for file in health.sums)
        listed[f"{artifact.jit}/{artifact.key}"] = [own, size]
        makers[own] = partial(packed, artifact, lambda health: health.state == "sound")
    return makers, listed


def _add_inventory(store: Store, inventory: Inventory, objects: dict[str, Maker]) -> set[str]:
    """Add our inventory and its artifacts, unless the store's is whole. Returns the objects of the one that stays."""
    name, (ours, listed) = f"jits/{inventory.key}", objects_of(inventory)
    stored = None if store.missed(name) else stored_inventory(store, name)
    theirs = [each for each, _ in stored.objects.values()] if stored else []
    if stored and all(store.each(store.has, theirs)):
        # They are looked for again once the deployment is on record, since a prune may come in between.
        ours = {each: ours.get(each, lambda: None) for each in theirs}
    else:
        stored = replace(inventory, objects=listed)
        store.distrust(name)
    objects |= {**ours, name: partial(as_contents, INVENTORIES, stored)}
    return {name, *ours}
