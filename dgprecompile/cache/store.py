"""The store that a fleet shares. Each object is a small archive, and is checked as one.

entries/ENTRY.BUILD   one of DeepGEMM's entries, with a digest of the flags and headers that its key leaves out
artifacts/DIGEST      one artifact of another JIT
shapes/KEY            a manifest of one shape, so that deployments share what they have in common
rehearsals/KEY        a rehearsal, under its own key and under that of the live server
jits/KEY              an inventory, which names the objects of its artifacts
learned/KEY-NEW       what live servers have compiled or tuned besides; learned/KEY is a copy of the latest
tables/NAME           a tuning table, which belongs to no deployment
index/KEY             a pointer to an entry, by what decides its machine code; not an archive
deployments/KEY       which objects a deployment needs, and on which stack; not an archive
pruning/ID            says that a prune is running

All that is under `v2/`. Format 1, under `v1/`, is read where format 2 lacks an object, and is never changed.
"""

import hashlib
import json
import logging
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import compress
from pathlib import Path
from typing import Any, TypeVar

from dgprecompile.cache import archive
from dgprecompile.cache.archive import Contents
from dgprecompile.cache.files import explained
from dgprecompile.cache.records import Kind, require_text
from dgprecompile.cache.remote import Remote
from dgprecompile.cache.transports import Stored
from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.core.fingerprint import Fingerprint, digest

log = logging.getLogger(__name__)

FORMAT = 2
USUAL_LIMIT = 16 << 20  # the bytes of an object whose size no record gives
PRUNE_SECONDS = 600  # the longest that a writer waits for a prune, which does not delete for longer

_T = TypeVar("_T")
_R = TypeVar("_R")
_AT_ONCE = 16
_OURS = re.compile("(entries|artifacts|shapes|rehearsals|jits|learned|tables|index|deployments|pruning)/[^/]+")
_PART_BYTES = 4 << 20  # in format 1

Maker = Callable[[], Contents | bytes | None]  # of an object; None where this node lacks it


@dataclass(frozen=True)
class Upload:
    """The record of the objects that a deployment needs. It is written before them, so that no prune deletes them."""

    deployment: str
    engine: str
    fingerprint: Fingerprint
    build: str
    shapes: dict[str, str]  # and their Ms
    objects: list[str]
    packages: dict[str, str]  # the versions of the engine and its JITs, if it was rehearsed


def _load(body: dict[str, Any]) -> Upload:
    found = Upload(**{**body, "fingerprint": Fingerprint(**body["fingerprint"])})
    require_text(found.deployment, found.engine, found.build, found.fingerprint.nvcc, *found.objects)
    require_text(*found.shapes.values(), *found.packages.values())
    return found


UPLOADS = Kind[Upload]("deployment", "deployments", 1, "[0-9a-f]{32}", lambda u: digest(asdict(u))[:32], _load)


def name_of(upload: Upload) -> str:
    return f"{UPLOADS.folder}/{UPLOADS.name_of(upload)}"


def _most_bytes(name: str, limit: int = USUAL_LIMIT) -> int:
    """The limit on an object's unpacked size. In format 1, an inventory's object holds its artifacts too."""
    return archive.MAX_BYTES if name.startswith("jits/") else max(limit, 4 * USUAL_LIMIT)


class Store:
    """Reads and writes a store's objects. Thread-safe. Whatever goes wrong in reading is a miss, and one warning."""

    def __init__(self, remote: Remote) -> None:
        self.remote = remote
        self.lacking: set[str] = set()  # what it should have been given, and was not
        self._has: dict[str, bool] = {}  # of the names that have been asked for
        self._found_any = False

    def each(self, function: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
        """Make several requests at once."""
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            return list(pool.map(function, items))

    def read(
        self, name: str, parse: Callable[[Path], _T], limit: int = USUAL_LIMIT, older: str | None = ""
    ) -> _T | None:
        """Download an object, and parse its file. `parse` raises ValueError if it is not what its name promises.

        `older` is its name in format 1, if that differs, or None if no object of that format may stand in.
        """
        with tempfile.TemporaryDirectory(prefix="dgprecompile-", ignore_cleanup_errors=True) as folder:
            file, self._has[name] = Path(folder, "object"), False
            try:
                current = self.remote.get(f"v{FORMAT}/{name}", file, limit)
                if not current and (older is None or not self._read_format_1(older or name, file)):
                    return None
                found = parse(file)
            except (ValueError, LookupError, TypeError, RecursionError, InputError):
                self.remote.warn(f"holds a damaged {name}, which is not used")
                return None
        self._has[name], self._found_any = bool(current), True
        return found

    def fetch(
        self, name: str, take: Callable[[Contents], _T], limit: int = USUAL_LIMIT, older: str | None = ""
    ) -> _T | None:
        """Download and unpack an archive, and hand it to `take`. Its artifacts last only while that runs."""
        most = _most_bytes(name, limit)
        return self.read(name, lambda file: take(archive.unpack(file, file.with_name("unpacked"), most)), limit, older)

    def _read_format_1(self, name: str, file: Path) -> bool:
        """Download an object of format 1: a line of JSON and then its bytes, or a list of the parts that hold them."""
        piece = file.with_name("piece")
        if not self.remote.get(f"v1/{name}", piece, 2 * _PART_BYTES):
            return False
        line, _, data = piece.read_bytes().partition(b"\n")
        head, checksum = json.loads(line), hashlib.sha256(data)
        if len(head["parts"]) > _most_bytes(name) // _PART_BYTES or not all(
            re.fullmatch("[0-9a-f]{64}", part) for part in head["parts"]
        ):
            raise ValueError
        with file.open("wb") as whole:
            whole.write(data)
            for part in head["parts"]:
                if not self.remote.get(f"v1/parts/{part}", piece, _PART_BYTES):
                    raise ValueError
                whole.write(data := piece.read_bytes())
                checksum.update(data)
                if hashlib.sha256(data).hexdigest() != part:
                    raise ValueError
        if (head["format"], head["name"], head["sha256"]) != (1, name, checksum.hexdigest()):
            raise ValueError
        return True

    def has(self, name: str) -> bool:
        if name not in self._has:
            self._has[name] = bool(self.remote.exists(f"v{FORMAT}/{name}"))
        return self._has[name]

    def missed(self, name: str) -> bool:
        """Whether an object has been asked for in vain."""
        return self._has.get(name) is False

    def distrust(self, name: str) -> None:
        """Count an object as absent, so that the next push replaces it."""
        self._has[name] = False

    def warn_if_empty(self) -> None:
        """Warn a reader that found nothing, since it cannot tell a mistyped name from an empty store."""
        if self._has and not (self._found_any or any(self._has.values()) or self.remote.may_write):
            self.remote.warn("does not exist, or holds nothing for this deployment")

    def push(self, upload: Upload, objects: Mapping[str, Maker]) -> set[str]:
        """Put a deployment on record, and write those of its objects that the store lacks. Returns those."""
        record = name_of(upload)
        if self.read(record, lambda file: UPLOADS.decode(file.read_bytes()), older=None) is None:
            if not self.write(record, lambda: UPLOADS.encode(upload)):  # then a prune would delete the objects
                self.lacking.update(name for name in objects if not self._has.get(name))
                return set()
            if not self._wait_for_pruners():
                self.lacking.add(record)
                return set()
            # Until now, nothing kept a prune from deleting what we have seen there.
            self._has = {name: has for name, has in self._has.items() if not has}

        def offer(name: str) -> bool:
            return not self.has(name) and self.write(name, objects[name])

        written: set[str] = set()
        for first in (True, False):  # records promise artifacts, so they go last
            names = [name for name in objects if name.startswith(("entries/", "artifacts/")) == first]
            written.update(compress(names, self.each(offer, names)))
            if self.remote.patient:  # a store that was too busy for many at once may take them one by one
                written.update(name for name in names if name in self.lacking and offer(name))
        return written

    def write(self, name: str, make: Maker) -> bool:
        """Write an object. One that belongs to a deployment goes through `push`, or a prune may delete it."""
        self._has[name] = False
        if self.remote.writable and (made := make()) is not None:
            with tempfile.TemporaryDirectory(prefix="dgprecompile-") as folder:
                with explained(folder), (file := Path(folder, "object")).open("wb") as stream:
                    stream.write(made) if isinstance(made, bytes) else archive.pack(made, stream)
                self._has[name] = self.remote.put(f"v{FORMAT}/{name}", file)
        (self.lacking.discard if self._has[name] else self.lacking.add)(name)
        return self._has[name]

    def _wait_for_pruners(self) -> bool:
        """Wait for any running prune; False on a time-out.

        Each side leaves its file before it looks for the other's.
        """
        deadline = time.monotonic() + (PRUNE_SECONDS if self.remote.patient else self.remote.timeout)
        level = logging.INFO
        with suppress(SetupError):  # a writer that may not list it can still upload
            while any(time.time() - mark.time < PRUNE_SECONDS for mark in self.listing("pruning").values()):
                if time.monotonic() > deadline:
                    self.remote.failure = self.remote.failure or "is still being pruned"
                    self.remote.writable = False
                    return False
                log.log(level, "waiting for a prune of %s", self.remote)
                level = logging.DEBUG
                time.sleep(0.5)
        return True

    def listing(self, folder: str = "") -> dict[str, Stored]:
        """The objects in our own folders. Raises SetupError if the store cannot be listed."""
        found = self.remote.list(f"v{FORMAT}/{folder}".rstrip("/"), long=not folder)
        return {name: stored for path, stored in found.items() if _OURS.fullmatch(name := path.partition("/")[2])}

    def names_in(self, folder: str) -> list[str]:
        """The objects in one of our folders, or none if it cannot be listed, which is no failure of the store's."""
        return [path.partition("/")[2] for path in self.remote.names_in(f"v{FORMAT}/{folder}")]

    def uploads(self) -> tuple[dict[str, Upload], dict[str, ValueError]]:
        """The deployments that are on record, and the records that cannot be used. Raises SetupError."""

        def decoded(file: Path) -> Upload | ValueError:
            try:
                return UPLOADS.decode(file.read_bytes())
            except ValueError as problem:
                return problem

        names = [name for name in self.listing(UPLOADS.folder) if UPLOADS.is_file_name(f"{Path(name).name}.json")]
        found = dict(zip(names, self.each(lambda name: self.read(name, decoded, older=None), names), strict=True))
        if self.remote.failure:
            raise self.remote.error()
        usable = {name: upload for name, upload in found.items() if isinstance(upload, Upload)}
        return usable, {name: problem for name, problem in found.items() if isinstance(problem, ValueError)}

    @contextmanager
    def pruning(self) -> Iterator[Callable[[str], None]]:
        """Keep writers waiting, and give a function that deletes an object."""
        mark, deadline = f"pruning/{uuid.uuid4().hex}", time.monotonic() + PRUNE_SECONDS

        def delete(name: str) -> None:
            if time.monotonic() > deadline:
                raise SetupError(f"the prune of {self.remote} has run for {PRUNE_SECONDS} seconds. Run it again.")
            if not self.remote.delete(f"v{FORMAT}/{name}"):
                raise self.remote.error()

        if not self.write(mark, lambda: b""):
            raise self.remote.error()
        try:
            yield delete
        finally:
            self.remote.delete(f"v{FORMAT}/{mark}")
