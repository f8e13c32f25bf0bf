"""Changes a cache. Every change is one rename or ends with a seal, so the cache is whole with or without locks."""

from __future__ import annotations

import errno
import io
import logging
import os
import shutil
import threading
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, cast

from dgprecompile.cache import placing, staging, users
from dgprecompile.cache.artifacts import OURS, Artifact, Health, copy_and_hash, examine, files_in, seal_for
from dgprecompile.cache.files import can_write, explained, make_folder, new_file, sync_folder, write_whole
from dgprecompile.cache.inventories import Inventory
from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import MANIFESTS, Manifest
from dgprecompile.cache.records import Kind, NewerFormatError, R
from dgprecompile.core.errors import BakeError
from dgprecompile.jits import JITS
from dgprecompile.jits.protocol import SEAL

log = logging.getLogger(__name__)


class Writer:
    """A thread-safe context manager that writes through a staging folder in each JIT's cache that it changes.

    While one is open, `prune` removes no artifact. `pruning` is for `prune` itself.
    """

    def __init__(self, cache: Cache, pruning: bool = False) -> None:
        self.cache, self._pruning = cache, pruning
        self._folders: dict[Path, Path] = {}
        self._undo, self._lock = ExitStack(), threading.Lock()

    def __enter__(self) -> Writer:
        with explained(self.cache.root):
            if not os.access(entries := make_folder(self.cache.entries_folder, self.cache.root), os.W_OK):
                code = errno.EROFS if os.statvfs(entries).f_flag & os.ST_RDONLY else errno.EACCES
                raise OSError(code, os.strerror(code), str(entries))
        self.folder = self.staging(self.cache.root)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def staging(self, root: Path) -> Path:
        with self._lock, explained(root):
            if root not in self._folders:
                self._folders[root] = self._undo.enter_context(staging.claimed(root, self._pruning))
            return self._folders[root]

    def publish(self, artifact: Artifact, files: Mapping[str, bytes | Path], build: str = "") -> bool:
        """Put what we have built or checked in place, with its checksums.

        An artifact that has no seal is replaced. False if a sound one was there: losing a race is fine.
        """
        with explained(artifact.root):
            staged, sums = self._stage(artifact, files)
            with new_file(staged / SEAL) as stream:
                stream.write(seal_for(artifact.name, sums, build))
            sync_folder(staged)
            for _ in range(10):
                present = examine(artifact, {name: sums[name] for name in sums if JITS[artifact.jit].is_input(name)})
                if present.state == "sound" and present.sums.keys() >= sums.keys():
                    shutil.rmtree(staged.parent)
                    placing.mend(artifact)
                    return False
                if present.state == "sound":
                    # A JIT may keep several kernels in one folder. Those that only the present one has are not lost.
                    for name in present.sums.keys() - sums.keys():
                        make_folder((staged / name).parent, staged)
                        shutil.copy(artifact.folder / name, staged / name)
                    (staged / SEAL).write_bytes(seal_for(artifact.name, {**present.sums, **sums}, build))
                if self._move_in(staged, artifact, present):
                    placing.mend(artifact)
                    return True
        raise BakeError(f"{artifact.folder} keeps being replaced by a damaged copy. Stop whatever else writes there.")

    def seal(self, artifact: Artifact, sums: Mapping[str, str], build: str) -> None:
        """Add checksums to checked files where they are, so that a running server never finds them gone."""
        self.write(artifact.folder / SEAL, seal_for(artifact.name, sums, build), root=artifact.root)

    def copy(self, source: Artifact, health: Health, target: Artifact) -> bool:
        """Publish an artifact from another cache, which has been examined.

        What a JIT wrote itself goes only to a place that has nothing usable, and stays without a seal.
        """
        files = {name: source.folder / name for name in health.sums}
        if health.state == "sound":
            return self.publish(target, files, health.build)
        with explained(target.root):
            staged, _ = self._stage(target, files)
            return not (present := examine(target)).usable and self._move_in(staged, target, present)

    def _stage(self, artifact: Artifact, files: Mapping[str, bytes | Path]) -> tuple[Path, dict[str, str]]:
        parent = self.staging(artifact.root) / uuid.uuid4().hex
        staged, sums = make_folder(parent / artifact.name, parent), {}
        for name, content in files.items():
            make_folder((staged / name).parent, staged)
            source = io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")
            with source, new_file(staged / name) as target:
                sums[name] = copy_and_hash(source, target)
        if problem := JITS[artifact.jit].check(staged):
            raise BakeError(f"{artifact.name} was not added to {artifact.root}, since {problem}. Bake again.")
        return staged, sums

    def _move_in(self, staged: Path, artifact: Artifact, present: Health) -> bool:
        """Rename a staged folder into an artifact's place. False if another writer has just taken that."""
        with suppress(FileNotFoundError):  # another bake got there first
            if present.usable and artifact.jit != "deep_gemm" and can_write(artifact.folder):
                return _fill(staged, artifact, present)
            if present.state == "corrupt":
                quarantine = make_folder(artifact.root / OURS / "quarantine", artifact.root)
                artifact.folder.rename(quarantine / f"{artifact.name}.{uuid.uuid4().hex[:8]}")
                log.warning("set %s aside: %s", artifact.name, present.reason)
            elif present.usable:
                self.remove(artifact.folder, artifact.root)
        try:
            staged.rename(make_folder(artifact.folder.parent, artifact.root) / artifact.name)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        return True

    def remove(self, path: Path, root: Path) -> None:
        """Take a file or folder away in one rename, since half of an artifact can be fatal to a JIT."""
        with suppress(FileNotFoundError):
            path.rename(self.staging(root) / uuid.uuid4().hex)

    def save(self, kind: Kind[R], record: R) -> None:
        target = self.cache.folder_of(kind) / kind.file_name(record)
        if isinstance(record, Inventory):
            for root in {artifact.root for artifact in record.artifacts()}:
                users.register(self.cache, root)
        if kind.home:  # it may be on another file system than the staging folder
            write_whole(target, kind.encode(record))
        else:
            self.write(target, kind.encode(record))
        if kind.replaces:
            for path, old in Cache(self.cache.root).files(kind, cast(Any, record).key).items():
                if path != target and not isinstance(old, NewerFormatError) and kind.replaces(record, old):
                    with explained(self.cache.root):
                        path.unlink(missing_ok=True)

    def write(self, target: Path, data: bytes, public: bool = True, root: Path | None = None) -> None:
        """`root` is the cache that holds `target`, if that is another JIT's."""
        with explained(root := root or self.cache.root):
            with new_file(staged := self.staging(root) / uuid.uuid4().hex, public) as stream:
                stream.write(data)
            staged.replace(make_folder(target.parent, root) / target.name)

    def remove_withheld_values(self) -> None:
        """Replace each manifest that holds another program's variables by one that does not."""
        for path, found in Cache(self.cache.root).files(MANIFESTS).items():
            if isinstance(found, Manifest) and found.withheld:
                self.save(MANIFESTS, found)
                if path.name != MANIFESTS.file_name(found):
                    with suppress(OSError):  # another bake got there first
                        path.unlink()


def _fill(staged: Path, artifact: Artifact, present: Health) -> bool:
    """Replace a folder's files one by one, and its seal last. A running server may be working in that folder."""
    names = sorted(files_in(artifact.jit, staged))
    for name in present.sums.keys() - set(names):
        (artifact.folder / name).unlink(missing_ok=True)
    for name in (*names, SEAL):
        shutil.copy(staged / name, copy := staged.with_name(uuid.uuid4().hex))
        copy.replace(make_folder((artifact.folder / name).parent, artifact.root) / Path(name).name)
    return examine(artifact).state == "sound"  # or another writer's files are among ours
