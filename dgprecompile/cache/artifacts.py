"""Checks an artifact, which is a folder that a JIT hits or misses as a whole.

Its *seal* is a file inside it with the SHA-256 of each of the others. The two arrive by one rename, since racing
writers may produce different bytes.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from dgprecompile.jits import JITS
from dgprecompile.jits.protocol import SEAL

SEAL_FORMAT = 1
OURS = "dgprecompile"  # the folder, in each JIT's cache, of all that is not an artifact

# A path that cannot leave the folder that it is joined to.
INNER_PATH = re.compile(r"(?!(.*/)?\.\.?(/|$))[^/\0\n]+(/[^/\0\n]+)*")


class Artifact(NamedTuple):
    jit: str
    root: Path  # the JIT's cache
    key: str  # its path in there

    @property
    def folder(self) -> Path:
        return self.root / self.key

    @property
    def name(self) -> str:
        return self.folder.name


class Health(NamedTuple):
    """The result of checking an artifact. An `unsealed` one, written by the JIT, looks whole but has no checksums."""

    state: Literal["sound", "unsealed", "missing", "corrupt"]
    reason: str = ""
    sums: Mapping[str, str] = {}  # of its files, by their paths within it
    build: str = ""  # a digest of the flags and headers that it was built with, where its key leaves them out

    @property
    def usable(self) -> bool:
        return self.state in ("sound", "unsealed")


def copy_and_hash(source: BinaryIO, target: BinaryIO | None = None) -> str:
    digest = hashlib.sha256()
    while chunk := source.read(1 << 20):
        digest.update(chunk)
        if target:
            target.write(chunk)
    return digest.hexdigest()


def _sum(path: str) -> str:
    with open(path, "rb", buffering=0) as stream:
        return copy_and_hash(stream)


def seal_for(name: str, sums: Mapping[str, str], build: str) -> bytes:
    record = {"format": SEAL_FORMAT, "entry": name, "sha256": sums, **({"build": build} if build else {})}
    return json.dumps(record, sort_keys=True, indent=1).encode() + b"\n"


def files_in(jit: str, folder: Path) -> dict[str, Path]:
    """The files of an artifact that its checksums cover."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names if name != SEAL)
    return {name: path for path in paths if JITS[jit].is_sealed(name := str(path.relative_to(folder)))}


def examine(artifact: Artifact, expected: Mapping[str, str] = {}) -> Health:
    """Check an artifact's files, and change none. `expected` holds the sums that some of them must have."""
    jit, folder = JITS[artifact.jit], artifact.folder
    if not os.path.lexists(folder):
        return Health("missing")
    try:
        sealed, build = _read_seal(artifact) if os.path.lexists(folder / SEAL) else (None, "")
        if problem := jit.check(folder):
            return Health("corrupt", problem)
        sums = {name: _sum(f"{folder}/{name}") for name in sealed or files_in(artifact.jit, folder)}
    except OSError as error:
        if not os.path.lexists(folder):  # it was pruned or replaced meanwhile
            return Health("missing")
        return Health("corrupt", f"{os.path.basename(error.filename or folder)} cannot be read: {error.strerror}")
    except ValueError as problem:
        return Health("corrupt", str(problem))
    for name in sums:
        if sealed and sums[name] != sealed[name]:
            return Health("corrupt", f"{name} does not match its checksum")
    for name in expected:
        if sums.get(name) != expected[name]:
            return Health("corrupt", f"{name} is not the source that the JIT generates")
    return Health("sound" if sealed else "unsealed", "", sums, build)


def _read_seal(artifact: Artifact) -> tuple[dict[str, str], str]:
    try:
        record = json.loads((artifact.folder / SEAL).read_bytes())
        # A later format is checked like ours: the number itself may be what is damaged.
        unknown = record["format"] > SEAL_FORMAT and "sha256" not in record
        sums, owner = ({} if unknown else dict(record["sha256"])), record.get("entry")
        if owner is None:  # its paths start at the cache's root, and may lead to files that only a build reads
            prefix = f"{artifact.key}/"
            sums = {name.removeprefix(prefix): sums[name] for name in sums if name.startswith(prefix)}
        whole = sums and all(map(INNER_PATH.fullmatch, sums)) and isinstance(record.get("build", ""), str)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"{SEAL} is damaged") from None
    if unknown:
        raise ValueError(f"{SEAL} has format {record['format']}, which this release cannot check")
    if owner not in (None, artifact.name):
        raise ValueError(f"holds the files of {owner}")
    if not whole or not sums.keys() >= set(JITS[artifact.jit].required):
        raise ValueError(f"{SEAL} is damaged")
    return {name: sums[name] for name in sums if JITS[artifact.jit].is_sealed(name)}, record.get("build", "")


def inspect(artifact: Artifact) -> Health:
    """Examine an artifact as its JIT would see it here. Of the other JITs' folders, only a sealed one counts."""
    health = examine(artifact)
    if health.state == "unsealed" and artifact.jit != "deep_gemm":
        return Health("missing", "it has no checksums")
    why = health.usable and JITS[artifact.jit].why_missed(artifact.folder)
    return Health("missing", why) if why else health


def scan(jit: str, root: Path) -> Iterator[Artifact]:
    """The artifacts in a JIT's cache that have a checksum file."""
    for parent, folders, names in os.walk(root):
        if SEAL in names and parent != str(root):
            folders.clear()
            yield Artifact(jit, root, os.path.relpath(parent, root))
        elif OURS in folders:
            folders.remove(OURS)
