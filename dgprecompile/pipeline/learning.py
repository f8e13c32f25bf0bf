"""Keeps what a deployment's live servers have compiled or tuned, in the cache and in the store.

Each record holds all that its writer knew, so a reader needs only the newest few. A writer adds an object under a new
name, and never changes one. It also leaves a copy under the bare key, for the readers that cannot list a store.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from dgprecompile.cache import placing
from dgprecompile.cache.artifacts import Artifact, Health, examine, inspect
from dgprecompile.cache.inventories import INVENTORIES, Listing
from dgprecompile.cache.learned import LEARNED, Learned
from dgprecompile.cache.local import Cache
from dgprecompile.cache.writer import Writer
from dgprecompile.core.plan import Plan
from dgprecompile.host.build import Build
from dgprecompile.pipeline import sharing
from dgprecompile.pipeline.rehearsing import request_for
from dgprecompile.pipeline.survey import Survey, roots_of
from dgprecompile.rehearsal.request import installed

if TYPE_CHECKING:
    from dgprecompile.cache.archive import Contents
    from dgprecompile.cache.store import Store

_MOST_FETCHED = 16

Item = tuple[str, str]


class Learning:
    """What has been learned for one plan."""

    def __init__(self, cache: Cache, plan: Plan) -> None:
        self._cache, self._plan, self._request = cache, plan, request_for(plan)
        self._key, self.roots = self._request.key_for_other_jits, roots_of(plan)
        self._stored: set[Item] = set()  # what the store is known to have

    @cached_property
    def build(self) -> Build:
        return Build(self._request.stack)

    def survey(self) -> Survey:
        records = [record.moved_to(self.roots) for record in self._cache.kept(LEARNED, self._key)]
        found = Survey.of(records)
        entries = (self._cache.locate(entry) for record in records for entry in record.entries)
        return found._replace(health=found.health | {artifact: examine(artifact) for artifact in entries})

    def fetch(self, store: Store) -> None:
        """Add what other servers have learned."""

        def take(contents: Contents) -> Learned:
            [record] = (found for found in contents.of(LEARNED) if found.key == self._key)
            return record

        latest = f"{LEARNED.folder}/{self._key}"
        names = sorted(name for name in store.names_in(LEARNED.folder) if name.startswith(f"{latest}-"))
        records = store.each(lambda name: store.fetch(name, take, older=None), names[-_MOST_FETCHED:] or [latest])
        for record in filter(None, records):
            if not all(inspect(self._artifact(item)).usable for item in record.items):
                with Writer(self._cache) as writer:
                    sharing.fetch_artifacts(store, writer, record, self.roots, only_lacking=True)
                    store.each(partial(self._fetch_entry, store, writer), record.entries.items())
            self._stored |= {item for item in record.items if inspect(self._artifact(item)).usable}

    def _fetch_entry(self, store: Store, writer: Writer, listed: tuple[str, str]) -> None:
        if not examine(self._cache.locate(listed[0])).usable:
            publish = partial(writer.publish, self._cache.own(listed[0]), build=self.build.digest)
            sharing.SharedEntries(store, self.build).fetch(*listed, publish)

    def save(self, new: Iterable[Artifact] = ()) -> Learned | None:
        """Merge `new`, what was fetched and the cache's records into one. If nothing changes, nothing is written.

        What the inventory lists is left out. So is what is lost or damaged, since only a server can make it again.
        """
        files = {
            path: found for path, found in self._cache.files(LEARNED, self._key).items() if isinstance(found, Learned)
        }
        items = {(found.jit, found.name if found.jit == "deep_gemm" else found.key) for found in new}
        items = items.union(self._stored, *(found.items for found in files.values()))
        for inventory in self._cache.kept(INVENTORIES, self._key):
            items -= {(artifact.jit, artifact.key) for artifact in inventory.artifacts(self.roots)}
        health = {item: inspect(self._artifact(item)) for item in sorted(items)}
        record = self._record({item: own for item, own in health.items() if own.state == "sound"})
        for artifact in record.artifacts(self.roots):
            with suppress(OSError):  # the plugin mends a copy of a cache that is read-only
                placing.mend(artifact)
        name = LEARNED.file_name(record) if record.items else None
        outdated = [
            path for path, found in files.items() if found.deployment == record.deployment and path.name != name
        ]
        if name and name not in (path.name for path in files):
            with Writer(self._cache) as writer:
                writer.save(LEARNED, record)
        for path in outdated:
            with suppress(OSError):  # another server got there first, or it is in a root that is only read
                path.unlink()
        return record if name else None

    def upload(self, store: Store, record: Learned | None) -> bool:
        """Add a record to the store with its artifacts, and return whether that lacked any of them."""
        from dgprecompile.cache.store import Upload

        if not record or record.items <= self._stored or not store.remote.may_write:
            return False
        shared, (objects, listed) = sharing.SharedEntries(store, self.build), sharing.objects_of(record)
        for entry in record.entries:
            objects[shared.name(entry)] = partial(sharing.packed, self._cache.locate(entry), shared.accepts)
        latest, stored = (
            f"{LEARNED.folder}/{self._key}",
            partial(sharing.as_contents, LEARNED, replace(record, objects=listed)),
        )
        objects[f"{latest}-{int(time.time()):08x}{LEARNED.name_of(record)[-8:]}"] = objects[latest] = stored
        store.distrust(latest)
        plan, fingerprint = self._plan, self._request.stack.fingerprint
        store.push(
            Upload(plan.title, plan.engine, fingerprint, self.build.digest, {}, sorted(objects), installed()), objects
        )
        if not store.lacking & objects.keys():
            self._stored |= record.items
        return True

    def _artifact(self, item: Item) -> Artifact:
        jit, key = item
        return self._cache.locate(key) if jit == "deep_gemm" else Artifact(jit, self.roots[jit], key)

    def _record(self, health: dict[Item, Health]) -> Learned:
        jits = {
            jit: Listing(keys=[key for its, key in health if its == jit]) for jit, _ in health if jit != "deep_gemm"
        }
        entries = {key: own.sums["kernel.cu"] for (jit, key), own in health.items() if jit == "deep_gemm"}
        found = Learned(self._key, self._plan.engine, self._plan.title, jits, installed(), entries=entries)
        return found.moved_to(self.roots)
