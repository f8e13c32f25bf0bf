"""Changes a cache. Every change is one rename, so the cache is whole with or without locks."""

from __future__ import annotations

import errno
import fcntl
import json
import logging
import os
import shutil
import socket
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from dgprecompile.cache import entries
from dgprecompile.cache.files import explained, make_folder, sync_folder, write_file
from dgprecompile.cache.manifests import Manifest
from dgprecompile.cache.store import Cache
from dgprecompile.core.errors import BakeError

log = logging.getLogger(__name__)

# Another host's locks and processes may be invisible here, so its staging counts as in use for this long.
_STALE_SECONDS = 24 * 3600
_STARTING_SECONDS = 60


@contextmanager
def bake_lock(cache: Cache) -> Iterator[None]:
    """Keeps bakes on one node from doing the same work. The system frees it when its holder dies."""
    from filelock import Timeout, UnixFileLock

    lock = UnixFileLock(cache.ours / "lock", mode=0o666)
    with explained(cache.root):
        make_folder(cache.ours)
    try:
        try:
            lock.acquire(timeout=0)
        except Timeout:
            log.info("waiting for another bake into %s", cache.root)
            lock.acquire(poll_interval=0.05)
    except (OSError, NotImplementedError) as error:
        log.debug("going on without a lock: %s", error)
    try:
        yield
    finally:
        lock.release()


class Writer:
    """A context manager with a staging folder of its own, on the cache's file system."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.folder = cache.staging_folder / uuid.uuid4().hex

    def __enter__(self) -> Writer:
        import psutil

        owner = {"host": socket.gethostname(), "pid": os.getpid(), "started": psutil.Process().create_time()}
        with explained(self.cache.root):
            make_folder(self.cache.entries_folder)
            if not os.access(self.cache.entries_folder, os.W_OK):
                code = errno.EROFS if os.statvfs(self.cache.entries_folder).f_flag & os.ST_RDONLY else errno.EACCES
                raise OSError(code, os.strerror(code), str(self.cache.entries_folder))
            try:
                write_file(make_folder(self.folder) / "owner", json.dumps(owner).encode())
                self._owner = (self.folder / "owner").open("rb+")
            except OSError:
                shutil.rmtree(self.folder, ignore_errors=True)
                raise
        with suppress(OSError):
            fcntl.flock(self._owner, fcntl.LOCK_EX)
        return self

    def __exit__(self, *_: object) -> None:
        self._owner.close()
        shutil.rmtree(self.folder, ignore_errors=True)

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

    def adopt(self, entry: str) -> None:
        """Give a checksum to an entry that DeepGEMM wrote, so that later damage shows."""
        folder = self.cache.entries_folder / entry
        health, files = entries.examine(folder)
        if health.state == "native":
            with suppress(OSError):  # it is usable as it is, and may be another user's
                checksum = entries.with_checksum(entry, files)[entries.CHECKSUM_FILE]
                self._replace(folder / entries.CHECKSUM_FILE, checksum)

    def save(self, manifest: Manifest) -> None:
        with explained(self.cache.root):
            self._replace(make_folder(self.cache.manifests_folder) / manifest.file_name, manifest.to_bytes())

    def _replace(self, target: Path, data: bytes) -> None:
        staged = self.folder / uuid.uuid4().hex
        write_file(staged, data)
        staged.replace(target)


def in_use(staging: Path) -> bool:
    """Whether a running bake may own this staging folder."""
    import psutil

    try:
        age = time.time() - staging.stat().st_mtime
    except OSError:
        return False
    try:
        with (staging / "owner").open("rb") as stream:
            owner = json.load(stream)
            try:
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            except OSError:
                pass  # no locks here, so go by the process
        if owner["host"] != socket.gethostname():
            return age < _STALE_SECONDS
        process = psutil.Process(owner["pid"])
        return bool(abs(process.create_time() - owner["started"]) < 2 and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except (OSError, ValueError, KeyError, TypeError, psutil.Error):
        return age < _STARTING_SECONDS
