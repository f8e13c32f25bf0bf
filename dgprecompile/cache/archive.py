"""A cache as one `.tar.gz`: an index, then the entries and manifests under their paths in the cache."""

import gzip
import hashlib
import io
import json
import re
import tarfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from dgprecompile.cache import archived_units, entries, outcomes, rehearsals
from dgprecompile.cache.inventories import Inventory
from dgprecompile.cache.manifests import FILE_NAME, Manifest, sources_of
from dgprecompile.cache.outcomes import Outcome
from dgprecompile.cache.store import Cache
from dgprecompile.core.errors import BakeError, InputError
from dgprecompile.core.kernels import ENTRY_NAME
from dgprecompile.core.rehearsal import Rehearsal

FORMAT = 2  # format 1 is the same with no other JITs' caches
MAX_BYTES = 2 << 30  # unpacked; some ten thousand kernels

_INDEX = "dgprecompile-archive.json"
_MEMBER = re.compile(
    rf"cache/(?P<entry>{ENTRY_NAME.pattern})/(?P<file>{'|'.join(map(re.escape, entries.FILES))})"
    rf"|dgprecompile/manifests/{FILE_NAME.pattern}"
)


@dataclass
class Contents:
    entries: dict[str, dict[str, bytes]] = field(default_factory=dict)
    manifests: list[Manifest] = field(default_factory=list)
    rehearsals: list[Rehearsal] = field(default_factory=list)
    inventories: list[Inventory] = field(default_factory=list)
    units: archived_units.Units = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)

    def lacking(self) -> int:
        """How many of the manifests' kernels are not here. A shard rightly lacks those of the others."""
        return len(sources_of(self.manifests).keys() - self.entries.keys())

    def faults(self) -> list[str]:
        """Why this is not what its bakes were asked for: one has failed, or a whole one has lost kernels."""
        found = [str(outcome) for outcome in self.outcomes if outcome.state == "failed"]
        whole = {outcome.manifest for outcome in self.outcomes if outcome.shard[1] == 1 and outcome.state != "failed"}
        for manifest in self.manifests:
            if manifest.file_name in whole and (lost := len(manifest.sources.keys() - self.entries.keys())):
                found.append(f"the bake of {manifest.deployment} has lost {lost} of its kernels")
        return found


def collect(cache: Cache) -> Contents:
    """Every entry, DeepGEMM's own included. A damaged cache is refused rather than shipped."""
    manifests, unusable = cache.manifests()
    for path, problem in unusable.items():
        raise BakeError(f"{path} {problem}. Bake again, or run `dgprecompile prune`.")
    for path, outcome in outcomes.files(cache).items():
        if isinstance(outcome, Exception):
            raise BakeError(f"{path} {outcome}. Bake its deployment again, or delete that file.")
    contents = Contents(manifests=list({manifest.file_name: manifest for manifest in manifests}.values()))
    contents.rehearsals = list({rehearsals.file_name(found): found for found in rehearsals.kept(cache)}.values())
    contents.inventories, contents.units = archived_units.collect(cache)
    contents.outcomes = sorted(outcomes.kept(cache), key=lambda outcome: outcome.file_name)
    sources = sources_of(manifests)
    for entry in cache.reachable_names():
        folder = cache.locate(entry)
        health, files = entries.examine(folder, sources.get(entry))
        if health.state == "missing":  # pruned meanwhile
            continue
        if not health.usable:
            raise BakeError(f"{folder} is damaged: {health.reason}. Bake again to repair it, or delete it.")
        contents.entries[entry] = files if health.state == "sound" else entries.with_checksum(entry, files)
    if not contents.entries and not manifests and not contents.units:
        raise BakeError(f"{cache.root} holds no kernels. Bake first, or name the cache with --cache-dir.")
    return contents


def pack(contents: Contents) -> bytes:
    """With no times or owners in it, the same contents give the same bytes."""
    members = {
        f"cache/{entry}/{name}": data for entry, files in contents.entries.items() for name, data in files.items()
    }
    members.update((f"dgprecompile/manifests/{m.file_name}", m.to_bytes()) for m in contents.manifests)
    members.update(archived_units.members_of(contents.units))
    sums = {name: hashlib.sha256(data).hexdigest() for name, data in members.items()}
    index = {
        "format": FORMAT,
        "sha256": sums,
        "inventories": [inventory.to_json() for inventory in contents.inventories],
        "rehearsals": [rehearsals.to_json(one) for one in sorted(contents.rehearsals, key=rehearsals.file_name)],
        "bakes": [outcome.to_json() for outcome in contents.outcomes],
    }
    packed = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=packed, mode="wb", mtime=0, compresslevel=6) as compressed,
        tarfile.open(fileobj=compressed, mode="w", format=tarfile.GNU_FORMAT) as tar,
    ):
        for name, data in [(_INDEX, json.dumps(index, sort_keys=True, indent=1).encode()), *sorted(members.items())]:
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o644
            tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def _unpack(file: Path | BinaryIO, limit: int) -> dict[str, bytes]:
    # Reading all of the stream checks gzip's own checksum, and bounds tar's headers along with the files.
    plain = io.BytesIO()
    with gzip.open(file) as stream:
        while chunk := stream.read(1 << 20):
            plain.write(chunk)
            if plain.tell() > limit:
                raise InputError(f"unpacks to more than the limit of {limit:,} bytes")
    plain.seek(0)
    members: dict[str, bytes] = {}
    with tarfile.open(fileobj=plain, mode="r:") as tar:
        for member in tar:
            if member.type != tarfile.REGTYPE or member.issparse():
                raise InputError(f"holds {member.name!r}, a link or other special file; expected plain files")
            if not 0 <= member.size <= limit:
                raise InputError(f"gives {member.name!r} a size of {member.size} bytes")
            known = (
                member.name == _INDEX or _MEMBER.fullmatch(member.name) or archived_units.MEMBER.fullmatch(member.name)
            )
            if not known or member.name in members:
                raise InputError(f"holds {member.name!r}; expected cache entries and manifests, each once")
            stored = tar.extractfile(member)
            assert stored is not None
            members[member.name] = stored.read()
    return members


def _check(members: dict[str, bytes]) -> Contents:
    try:
        index = json.loads(members.pop(_INDEX))
        if index["format"] > FORMAT:
            raise InputError(f"has format {index['format']}, and this release reads {FORMAT}; upgrade dgprecompile")
        sums, rehearsed = {**index["sha256"]}, list(index.get("rehearsals", ()))
        listed, bakes = list(index.get("inventories", ())), list(index.get("bakes", ()))
    except (KeyError, ValueError, TypeError, RecursionError):
        raise InputError(f"has no readable {_INDEX}") from None
    try:
        contents = Contents(rehearsals=list(map(rehearsals.from_json, rehearsed)))
    except ValueError as problem:
        raise InputError(f"holds a rehearsal that {problem}") from None
    try:
        contents.outcomes = list(map(Outcome.from_json, bakes))
    except ValueError as problem:
        raise InputError(f"holds a record of a bake that {problem}") from None
    for name in sorted(sums.keys() | members.keys()):
        if name not in members or hashlib.sha256(members[name]).hexdigest() != sums.get(name):
            raise InputError(f"was altered: {name!r} does not match the index")
        if (parts := _MEMBER.fullmatch(name)) is None:
            continue
        if parts["entry"]:
            contents.entries.setdefault(parts["entry"], {})[parts["file"]] = members[name]
            continue
        try:
            contents.manifests.append(Manifest.from_bytes(members[name]))
        except ValueError as problem:
            raise InputError(f"holds a manifest that {problem}") from None
    contents.inventories, contents.units = archived_units.read(listed, members)
    sources = sources_of(contents.manifests)
    for entry, files in contents.entries.items():
        health = entries.judge(entry, files, sources.get(entry))
        if health.state != "sound":
            raise InputError(f"holds a damaged {entry}: {health.reason or 'it has no checksum'}")
    return contents


def read(file: Path | BinaryIO, limit: int = MAX_BYTES) -> Contents:
    """Check all of an archive. Nothing is written, and no name in it is ever used as a path unchecked."""
    try:
        return _check(_unpack(file, limit))
    except InputError as refusal:
        problem = str(refusal)
    except (
        gzip.BadGzipFile,
        EOFError,
        zlib.error,
        tarfile.TarError,
        ValueError,
        OverflowError,
        RecursionError,
    ) as error:
        problem = f"is cut off, or is not a .tar.gz ({error})"
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    name = file if isinstance(file, Path) else "the standard input"
    raise InputError(f"{name} {problem}. Nothing was imported; make the archive again with `dgprecompile export`.")
