"""Packs artifacts and records into one `.tar.gz`, and unpacks one, both as streams.

An index with the SHA-256 of every other member comes first. The members lie as they do in a cache, with the caches of
the other JITs under `jits/JIT/`.
"""

import gzip
import hashlib
import io
import json
import re
import tarfile
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, cast

from dgprecompile.cache.artifacts import INNER_PATH, OURS, Artifact, Health, examine, seal_for
from dgprecompile.cache.files import explained
from dgprecompile.cache.inventories import INVENTORIES
from dgprecompile.cache.learned import INVENTORY_KINDS, LEARNED
from dgprecompile.cache.local import RECORDS, Cache
from dgprecompile.cache.manifests import MANIFESTS, sources_of
from dgprecompile.cache.records import Kind, R
from dgprecompile.cache.rehearsals import REHEARSALS
from dgprecompile.cache.tables import TABLES
from dgprecompile.core.errors import BakeError, InputError
from dgprecompile.core.kernels import ENTRY_NAME
from dgprecompile.jits import JITS, OTHER_JITS
from dgprecompile.jits.protocol import SEAL

# 4 adds tuning tables, and 5 what servers learned. An archive has the lowest that it can, for earlier releases.
FORMAT = 5
MAX_BYTES = 2 << 30  # unpacked

_INDEX = "dgprecompile-archive.json"
_MOST_RECORD_BYTES = 64 << 20  # these are read whole
_HEADER_BYTES = 1 << 20
_MALFORMED = (gzip.BadGzipFile, EOFError, zlib.error, tarfile.TarError, ValueError, OverflowError, RecursionError)
_IN_INDEX = {INVENTORIES: "inventories", REHEARSALS: "rehearsals"}  # where formats 1 and 2 keep these


@dataclass
class Contents:
    """The contents of an archive: artifacts that have been examined, wherever they lie, and records."""

    artifacts: dict[Artifact, Health] = field(default_factory=dict)
    records: list[tuple[Kind[Any], Any]] = field(default_factory=list)

    def of(self, kind: Kind[R]) -> list[R]:
        return [record for its, record in self.records if its is kind]

    @property
    def entries(self) -> set[str]:
        return {artifact.name for artifact in self.artifacts if artifact.jit == "deep_gemm"}


def _members(contents: Contents) -> Iterator[tuple[str, bytes | Path, str]]:
    """The name, content and SHA-256 of each member of the archive."""
    made = {f"{OURS}/{kind.folder}/{kind.file_name(record)}": kind.encode(record) for kind, record in contents.records}
    for artifact, health in contents.artifacts.items():
        place = artifact.key if artifact.jit == "deep_gemm" else f"jits/{artifact.jit}/{artifact.key}"
        yield from ((f"{place}/{name}", artifact.folder / name, checksum) for name, checksum in health.sums.items())
        if health.state == "sound":
            made[f"{place}/{SEAL}"] = seal_for(artifact.name, health.sums, health.build)
    yield from ((name, data, hashlib.sha256(data).hexdigest()) for name, data in made.items())


class _Hashing:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.digest, self.size = stream, hashlib.sha256(), 0

    def read(self, size: int = -1) -> bytes:
        self.digest.update(data := self._stream.read(size))
        return data

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        self.size += len(data)
        return self._stream.write(data)


def pack(contents: Contents, target: BinaryIO) -> tuple[int, str]:
    """Write an archive, and return its size and SHA-256. It holds no times or owners, so it can be reproduced."""
    members = {name: (content, checksum) for name, content, checksum in sorted(_members(contents), key=lambda m: m[0])}
    sizes = {name: len(c) if isinstance(c, bytes) else c.stat().st_size for name, (c, _) in members.items()}
    if (total := sum(sizes.values())) > MAX_BYTES:
        raise BakeError(f"the archive would unpack to {total:,} bytes, over the limit of {MAX_BYTES:,}. Prune first.")
    sums = {name: checksum for name, (_, checksum) in members.items()}
    version = FORMAT if contents.of(LEARNED) else 4 if contents.of(TABLES) else 3
    index = json.dumps({"format": version, "bytes": total, "sha256": sums}, sort_keys=True, indent=1).encode()
    written = _Hashing(target)
    with (
        gzip.GzipFile("", "wb", 6, cast(BinaryIO, written), mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w|", format=tarfile.GNU_FORMAT) as tar,
    ):
        for name, (content, checksum) in {_INDEX: (index, hashlib.sha256(index).hexdigest()), **members}.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = sizes.get(name, len(index)), 0o644
            with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as stream:
                tar.addfile(member, cast(BinaryIO, source := _Hashing(stream)))
            if source.digest.hexdigest() != checksum:
                raise BakeError(f"{content!s} changed while it was being packed. Try again when nothing writes there.")
    return written.size, written.digest.hexdigest()


class _Bounded:
    """Ends a stream that runs on past what has been announced, such as a header of gigabytes."""

    def __init__(self, stream: gzip.GzipFile) -> None:
        self._stream, self.left = stream, _HEADER_BYTES

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.left -= len(data)
        if self.left < 0:
            raise InputError("has more data than its members account for")
        return data


def _is_member(name: str) -> bool:
    first, second, rest = [*name.split("/", 2), "", ""][:3]
    if first == "cache":
        return bool(ENTRY_NAME.fullmatch(second)) and (rest == SEAL or JITS["deep_gemm"].is_sealed(rest))
    if first == "jits":
        return second in OTHER_JITS and bool(INNER_PATH.fullmatch(rest))
    return first == OURS and any(second == kind.folder and kind.is_file_name(rest) for kind in RECORDS)


def _read_index(name: str, stream: BinaryIO) -> dict[str, Any]:
    try:
        index: dict[str, Any] = json.load(stream) if name == _INDEX else {}
        if index["format"] > FORMAT:
            raise InputError(f"has format {index['format']}, and this release reads {FORMAT}; upgrade dgprecompile")
        lists = {key: list(index.get(key, ())) for key in _IN_INDEX.values()}
        return {**lists, "sha256": {**index["sha256"]}, "bytes": int(index.get("bytes", 0))}
    except (KeyError, ValueError, TypeError, RecursionError):
        raise InputError(f"has no readable {_INDEX}") from None


def _walk(file: Path | BinaryIO, limit: int) -> Iterator[tuple[str, BinaryIO]]:
    """Each member's name and content. Raises InputError before any that is too large, or is no plain file."""
    total = 0
    with gzip.open(file) as plain, tarfile.open(fileobj=cast(BinaryIO, stream := _Bounded(plain)), mode="r|") as tar:
        for member in tar:
            name, stream.left = member.name, member.size + _HEADER_BYTES
            if member.type != tarfile.REGTYPE or member.issparse() or member.size < 0:
                raise InputError(f"holds {name!r}, a link or other special file; expected plain files")
            _require_within(total := total + member.size, limit)
            if member.size > _MOST_RECORD_BYTES and (not name.startswith("jits/") or name.endswith(SEAL)):
                raise InputError(
                    f"holds {name!r}, which is over the limit of {_MOST_RECORD_BYTES:,} bytes for its kind"
                )
            yield name, cast(BinaryIO, tar.extractfile(member))
        while stream.read(1 << 16):  # gzip checks its own checksum at the end
            pass


def _require_within(size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"unpacks to more than the limit of {limit:,} bytes")


def _extract(file: Path | BinaryIO, folder: Path, limit: int) -> dict[str, Any]:
    members = _walk(file, limit)
    index, seen = _read_index(*next(members, ("", io.BytesIO()))), set()
    _require_within(index["bytes"], limit)
    # Formats 1 and 2 give no total. Where a file can be read twice, it is added up before a disk is filled.
    if not index["bytes"] and isinstance(file, Path) and file.is_file():
        deque(_walk(file, limit), maxlen=0)
    for name, source in members:
        if not _is_member(name) or name in seen:
            raise InputError(f"holds {name!r}; expected cache entries and manifests, each once")
        seen.add(name)
        if name not in index["sha256"] or _write(source, folder / name, folder) != index["sha256"][name]:
            raise InputError(f"was altered: {name!r} does not match the index")
    for name in sorted(index["sha256"].keys() - seen):
        raise InputError(f"was altered: {name!r} does not match the index")
    return index


def _write(source: BinaryIO, path: Path, folder: Path) -> str:
    """Write a member, and give its SHA-256."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        target = path.open("xb", buffering=0)
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"holds {str(path.relative_to(folder))!r} as both a file and a folder") from None
    hashing = _Hashing(source)
    with target:
        while data := hashing.read(1 << 20):
            with explained(folder):  # so that a full disk does not pass for a damaged archive
                while data:
                    data = data[target.write(data) :]
    return hashing.digest.hexdigest()


class _Unpacked(Cache):
    def folder_of(self, kind: Kind[Any]) -> Path:
        return self.ours / kind.folder


def _check(index: Mapping[str, Any], unpacked: Cache) -> Contents:
    contents = Contents(records=[(kind, record) for kind in RECORDS for record in _records(kind, index, unpacked)])
    sources = sources_of(contents.of(MANIFESTS))
    wanted = {unpacked.own(e): {"kernel.cu": sources[e]} if e in sources else {} for e in unpacked.entry_names()}
    wanted |= {artifact: {} for artifact in _of_other_jits(contents, index["sha256"], roots_in(unpacked.root))}
    for artifact, expected in wanted.items():
        health = contents.artifacts[artifact] = examine(artifact, expected)
        if not may_be_packed(artifact, health):
            raise InputError(f"holds a damaged {artifact.name}: {health.reason or 'it lacks files'}")
    return contents


def _records(kind: Kind[R], index: Mapping[str, Any], unpacked: Cache) -> Iterator[R]:
    try:
        for found in unpacked.files(kind).values():
            if isinstance(found, Exception):
                raise found
            yield found
        for body in index[_IN_INDEX[kind]] if kind in _IN_INDEX else ():
            yield kind.decode(json.dumps(body).encode())
    except (OSError, ValueError) as problem:
        raise InputError(f"holds a {kind.title} that {problem}") from None


def _of_other_jits(contents: Contents, members: Iterable[str], roots: Mapping[str, Path]) -> list[Artifact]:
    inventories = (found for kind in INVENTORY_KINDS for found in contents.of(kind) if not found.objects)
    if listed := [artifact for inventory in inventories for artifact in inventory.artifacts(roots)]:
        return listed
    # An object of a store holds one artifact, and no inventory.
    seals = (re.fullmatch(f"jits/([^/]*)/(.*)/{re.escape(SEAL)}", name) for name in members)
    return [Artifact(seal[1], roots[seal[1]], seal[2]) for seal in seals if seal]


def may_be_packed(artifact: Artifact, health: Health) -> bool:
    """Whether an archive takes an artifact. Only DeepGEMM's entries may be without a seal."""
    return health.usable if artifact.jit == "deep_gemm" else health.state == "sound"


def roots_in(folder: Path) -> dict[str, Path]:
    """Where an unpacked archive has the other JITs' caches."""
    return {jit: folder / "jits" / jit for jit in OTHER_JITS}


def unpack(file: Path | BinaryIO, folder: Path, limit: int = MAX_BYTES) -> Contents:
    """Unpack an archive into a new scratch folder, and check all of it."""
    try:
        return _check(_extract(file, folder, limit), _Unpacked(folder))
    except InputError as refusal:
        problem = str(refusal)
    except _MALFORMED as error:
        problem = f"is cut off, or is not a .tar.gz ({error})"
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    name = file if isinstance(file, Path) else "the standard input"
    raise InputError(f"{name} {problem}. Nothing was imported; make the archive again with `dgprecompile export`.")
