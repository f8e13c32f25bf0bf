"""The store that a fleet shares. Each object is a small archive, and is checked as one.

entries/ENTRY.BUILD   one of DeepGEMM's entries, with a digest of the flags and headers that its key leaves out
artifacts/DIGEST      one artifact of another JIT
shapes/KEY            a manifest of one shape, so that deployments share what they have in common
rehearsals/KEY        a rehearsal, under its own key and under that of the live server
jits/KEY              an inventory, which names the objects of its artifacts
index/KEY             a pointer to an entry, by what decides its machine code; not an archive
deployments/KEY       an upload: which objects a deployment needs; not an archive
pruning/ID            says that a prune is running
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
USUAL_LIMIT = 64 << 20  # the bytes of an object whose size no record gives

_T = TypeVar("_T")
_R = TypeVar("_R")
_AT_ONCE = 16
_PRUNE_SECONDS = 600  # the longest that a writer waits for a prune, which does not delete for longer
_MOST_PARTS, _PART_BYTES = 512, 5 << 20  # in format 1

Maker = Callable[[], Contents | bytes | None]  # of an object; None where this node lacks it


@dataclass(frozen=True)
class Upload:
    """The objects that a deployment needs. It is written before them, so that no prune takes them for unused."""

    deployment: str
    engine: str
    fingerprint: Fingerprint
    build: str
    shapes: dict[str, str]  # and their Ms
    objects: list[str]


def _load(body: dict[str, Any]) -> Upload:
    fields = {name: value for name, value in body.items() if name != "format"}
    found = Upload(**{**fields, "fingerprint": Fingerprint(**body["fingerprint"])})
    require_text(
        found.deployment, found.engine, found.build, found.fingerprint.nvcc, *found.objects, *found.shapes.values()
    )
    return found


UPLOADS = Kind[Upload]("deployment", "deployments", 1, "[0-9a-f]{32}", lambda u: digest(asdict(u))[:32], asdict, _load)


def name_of(upload: Upload) -> str:
    return f"{UPLOADS.folder}/{UPLOADS.name_of(upload)}"


class Store:
    """Thread-safe. Whatever goes wrong in reading is a miss, and one warning."""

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
        with tempfile.TemporaryDirectory(prefix="dgprecompile-") as folder:
            file, self._has[name] = Path(folder, "object"), False
            try:
                current = self.remote.get(f"v{FORMAT}/{name}", file, limit)
                if not current and (current is None or older is None or not self._read_format_1(older or name, file)):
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
        """The same for an archive, whose artifacts last only while `take` runs."""
        most = archive.MAX_BYTES if name.startswith("jits/") else limit  # in format 1, that holds the artifacts too
        return self.read(name, lambda file: take(archive.unpack(file, file.with_name("unpacked"), most)), limit, older)

    def _read_format_1(self, name: str, file: Path) -> bool:
        """There, an object is a line of JSON and then its bytes, or else lists the parts that hold them."""
        piece = file.with_name("piece")
        if not self.remote.get(f"v1/{name}", piece, _PART_BYTES):
            return False
        line, _, data = piece.read_bytes().partition(b"\n")
        head, checksum = json.loads(line), hashlib.sha256(data)
        if len(head["parts"]) > _MOST_PARTS or not all(re.fullmatch("[0-9a-f]{64}", part) for part in head["parts"]):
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
        """Whether it has been asked for in vain."""
        return self._has.get(name) is False

    def distrust(self, name: str) -> None:
        """Have the next push replace it."""
        self._has[name] = False

    def warn_if_empty(self) -> None:
        """A reader cannot tell a mistyped name from a store that nobody has filled."""
        if self._has and not self._found_any and not self.remote.may_write:
            self.remote.warn("does not exist, or holds nothing for this deployment")

    def push(self, upload: Upload, objects: Mapping[str, Maker], ask: bool) -> set[str]:
        """Record an upload, and write the objects that were missed or, with `ask`, that the store lacks.

        Returns those that it wrote. Records, which promise artifacts, go last.
        """
        if not self.remote.may_write or not (ask or any(map(self.missed, objects))):
            return set()
        if not self.has(name_of(upload)):
            self._write(name_of(upload), lambda: UPLOADS.encode(upload))
            if self._wait_for_pruners():
                self._has = {name: has for name, has in self._has.items() if not has}

        def offer(name: str) -> bool:
            return not (self.has(name) if ask else self._has.get(name, True)) and self._write(name, objects[name])

        written: set[str] = set()
        for first in (True, False):
            names = [name for name in objects if name.startswith(("entries/", "artifacts/")) == first]
            written.update(name for name, new in zip(names, self.each(offer, names), strict=True) if new)
        return written

    def _write(self, name: str, make: Maker) -> bool:
        self._has[name] = False
        if self.remote.writable and (made := make()) is not None:
            with tempfile.TemporaryDirectory(prefix="dgprecompile-") as folder:
                with explained(folder), (file := Path(folder, "object")).open("wb") as stream:
                    stream.write(made) if isinstance(made, bytes) else archive.pack(made, stream)
                self._has[name] = self.remote.put(f"v{FORMAT}/{name}", file)
        self.lacking.update([] if self._has[name] else [name])
        return self._has[name]

    def _wait_for_pruners(self) -> bool:
        """A writer and a pruner each leave their file before they look for the other's, so one sees the other."""
        deadline, waited = time.monotonic() + min(_PRUNE_SECONDS, self.remote.timeout * 10), False
        with suppress(SetupError):  # the uploads will fail too
            while self.remote.writable and time.monotonic() < deadline:
                if all(time.time() - mark.time > _PRUNE_SECONDS for mark in self.listing("pruning").values()):
                    break
                log.log(logging.DEBUG if waited else logging.INFO, "waiting for a prune of %s", self.remote)
                waited = True
                time.sleep(0.5)
        return waited

    def listing(self, folder: str = "") -> dict[str, Stored]:
        """Raises SetupError if the store cannot be listed."""
        found = self.remote.list(f"v{FORMAT}/{folder}".rstrip("/"))
        return {name.partition("/")[2]: stored for name, stored in found.items()}

    def uploads(self) -> dict[str, Upload]:
        """Every deployment that is on record. Raises SetupError if one cannot be read."""
        names = [name for name in self.listing(UPLOADS.folder) if not name.rpartition("/")[2].startswith(".")]
        found = self.each(
            lambda name: self.read(name, lambda file: UPLOADS.decode(file.read_bytes()), older=None), names
        )
        if self.remote.problem:
            raise self.remote.error()
        return {name: upload for name, upload in zip(names, found, strict=True) if upload}

    @contextmanager
    def pruning(self) -> Iterator[Callable[[str], None]]:
        """Keep writers waiting, and give a function that deletes an object."""
        mark, deadline = f"pruning/{uuid.uuid4().hex}", time.monotonic() + _PRUNE_SECONDS

        def delete(name: str) -> None:
            if time.monotonic() > deadline:
                raise SetupError(f"the prune of {self.remote} has run for {_PRUNE_SECONDS} seconds. Run it again.")
            if not self.remote.delete(f"v{FORMAT}/{name}"):
                raise self.remote.error()

        if not self._write(mark, lambda: b""):
            raise self.remote.error()
        try:
            yield delete
        finally:
            self.remote.delete(f"v{FORMAT}/{mark}")
