"""Changes a cache. Every change is one rename, so the cache is whole with or without locks."""

from __future__ import annotations

import errno
import json
import logging
import os
import shutil
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from dgprecompile.cache import entries, inventories, rehearsals, staging
from dgprecompile.cache.files import explained, make_folder, sync_folder, write_file
from dgprecompile.cache.index import Pointer
from dgprecompile.cache.inventories import Inventory
from dgprecompile.cache.manifests import Manifest
from dgprecompile.cache.outcomes import Outcome
from dgprecompile.cache.store import Cache
from dgprecompile.cache.units import StoredUnit
from dgprecompile.core.errors import BakeError
from dgprecompile.core.fingerprint import digest
from dgprecompile.core.rehearsal import Rehearsal

log = logging.getLogger(__name__)


class Writer:
    """A context manager with a staging folder of its own, on the cache's file system.

    While one is open, `prune` removes no kernel. `pruning` is for `prune` itself.
    """

    def __init__(self, cache: Cache, pruning: bool = False) -> None:
        self.cache, self._pruning = cache, pruning
        self.folder = cache.staging_folder / (uuid.uuid4().hex + staging.PRUNING * pruning)

    def __enter__(self) -> Writer:
        with explained(self.cache.root), ExitStack() as undo:
            make_folder(self.cache.entries_folder)
            if not os.access(self.cache.entries_folder, os.W_OK):
                code = errno.EROFS if os.statvfs(self.cache.entries_folder).f_flag & os.ST_RDONLY else errno.EACCES
                raise OSError(code, os.strerror(code), str(self.cache.entries_folder))
            undo.callback(shutil.rmtree, self.folder, ignore_errors=True)
            write_file(make_folder(self.folder) / "owner", b"")
            owner = undo.enter_context((self.folder / "owner").open("rb+", buffering=0))
            if self._pruning:
                with suppress(OSError):  # a full disk is when it is needed most
                    staging.claim(owner)
            else:
                staging.claim(owner)
                staging.wait_for_pruners(self.cache)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def publish(self, entry: str, files: Mapping[str, bytes]) -> bool:
        """Returns False if a usable entry was there first: losing a race is fine."""
        target = self.cache.entries_folder / entry
        source_digest = json.loads(files[entries.CHECKSUM_FILE]).get("sha256", {}).get("kernel.cu")
        with explained(self.cache.root):
            staged = make_folder(self.folder / uuid.uuid4().hex)
            for name, data in files.items():
                write_file(staged / name, data)
            sync_folder(staged)
            for _ in range(10):
                health = entries.inspect(target, source_digest)
                if health.usable:
                    shutil.rmtree(staged)
                    return False
                if health.state == "corrupt":
                    self._quarantine(target, health.reason)
                try:
                    staged.rename(target)
                    return True
                except OSError as error:
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                        raise
        raise BakeError(f"{target} keeps being replaced by a damaged copy. Stop whatever else writes there.")

    def _quarantine(self, target: Path, reason: str) -> None:
        with suppress(FileNotFoundError):  # another bake got there first
            target.rename(make_folder(self.cache.quarantine_folder) / f"{target.name}.{uuid.uuid4().hex[:8]}")
            log.warning("set %s aside: %s", target.name, reason)

    def adopt(self, entry: str) -> bool:
        """Give a checksum to an entry that DeepGEMM wrote, so that later damage shows. True if it was given."""
        folder = self.cache.entries_folder / entry
        health, files = entries.examine(folder)
        if health.state == "native":
            with suppress(OSError):  # it is usable as it is, and may be another user's
                checksum = entries.with_checksum(entry, files)[entries.CHECKSUM_FILE]
                self._replace(folder / entries.CHECKSUM_FILE, checksum)
                return True
        return False

    def save(self, manifest: Manifest) -> None:
        with explained(self.cache.root):
            self._replace(make_folder(self.cache.manifests_folder) / manifest.file_name, manifest.to_bytes())

    def point(self, pointer: Pointer) -> None:
        with explained(self.cache.root):
            self._replace(make_folder(self.cache.index_folder) / pointer.key, pointer.to_bytes())

    def keep(self, rehearsal: Rehearsal) -> None:
        self._write_json(self.cache.rehearsals_folder / rehearsals.file_name(rehearsal), rehearsals.to_json(rehearsal))

    def record(self, outcome: Outcome) -> None:
        """A bake of all the kernels takes the place of the shards' records too."""
        self._write_json(target := self.cache.outcomes_folder / outcome.file_name, outcome.to_json())
        with explained(self.cache.root):
            for other in target.parent.glob(f"{outcome.key}-*.json") if outcome.shard[1] == 1 else ():
                if other != target:
                    other.unlink(missing_ok=True)

    def list_units(self, inventory: Inventory) -> None:
        self._write_json(self.cache.inventories_folder / f"{inventory.key}.json", inventory.to_json())

    def own(self, unit: StoredUnit) -> None:
        """Note that we wrote it, so that `prune` may remove it."""
        self._write_json(
            self.cache.written_folder / digest(unit)[:32], {"format": inventories.FORMAT, **unit._asdict()}
        )

    def _write_json(self, target: Path, data: Mapping[str, Any]) -> None:
        with explained(self.cache.root):
            make_folder(target.parent)
            self._replace(target, json.dumps(data, sort_keys=True, indent=1).encode() + b"\n")

    def save_log(self, failed: Rehearsal, output: bytes) -> Path:
        with explained(self.cache.root):
            self._replace(path := make_folder(self.cache.rehearsals_folder) / f"{failed.key}.log", output)
        return path

    def remove_withheld_values(self) -> None:
        """Replace each manifest that holds another program's variables by one that does not."""
        for path, found in Cache(self.cache.root).manifest_files().items():
            if isinstance(found, Manifest) and found.withheld:
                self.save(found)
                if path.name != found.file_name:
                    with suppress(OSError):  # another bake got there first
                        path.unlink()

    def _replace(self, target: Path, data: bytes) -> None:
        staged = self.folder / uuid.uuid4().hex
        write_file(staged, data)
        staged.replace(target)
