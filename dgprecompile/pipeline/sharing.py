"""What a bake takes from the store and gives to it. Each object is a small archive, and is checked as one.

entries/ENTRY      one entry
shapes/KEY         a manifest of one shape, so that deployments share what they have in common
index/KEY          a pointer to an entry, by what decides its machine code
rehearsals/KEY     a rehearsal, under its own key and under that of the live server
jits/KEY           one deployment's caches of the other JITs
"""

import io
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from dgprecompile.cache import archive, entries
from dgprecompile.cache.archive import Contents
from dgprecompile.cache.index import Pointer
from dgprecompile.cache.inventories import Inventory
from dgprecompile.cache.manifests import Manifest, key_for
from dgprecompile.cache.remote import Remote
from dgprecompile.cache.store import Cache
from dgprecompile.cache.writer import Writer
from dgprecompile.core.errors import InputError
from dgprecompile.core.fingerprint import Fingerprint
from dgprecompile.core.kernels import KernelMap
from dgprecompile.core.rehearsal import Rehearsal
from dgprecompile.core.warmup import MSet, Shape
from dgprecompile.pipeline.targets import Inspection, inspect_cache

_T = TypeVar("_T")
Owns = Callable[[str], bool]  # whether a kernel with this source is the bake's to have


def _get(remote: Remote, name: str, take: Callable[[Contents], list[_T]]) -> _T | None:
    """`take` gives what the name promises, of which there must be exactly one."""

    def parse(data: bytes) -> _T:
        try:
            [found] = take(archive.read(io.BytesIO(data)))
        except InputError:
            raise ValueError from None
        return found

    return remote.get(name, parse)


def fetch_entry(remote: Remote, entry: str, source: str | None) -> dict[str, bytes] | None:
    def take(contents: Contents) -> list[dict[str, bytes]]:
        return [contents.entries[entry]] if entries.judge(entry, contents.entries[entry], source).usable else []

    return _get(remote, f"entries/{entry}", take)


def _fetch_map(remote: Remote, fingerprint: Fingerprint, request: tuple[Shape, MSet]) -> KernelMap | None:
    def take(contents: Contents) -> list[KernelMap]:
        maps = (
            found for manifest in contents.manifests if manifest.fingerprint == fingerprint for found in manifest.maps
        )
        return [found for found in maps if (found.shape, found.ms) == request]

    return _get(remote, f"shapes/{key_for(fingerprint, dict([request]))}", take)


def _requests(found: Inspection) -> list[tuple[Shape, MSet]]:
    return list(dict.fromkeys(request for plan in found.target.plans for request in plan.requests.items()))


def fetch(remote: Remote, writer: Writer, found: Inspection, owns: Owns) -> tuple[Inspection, set[str]]:
    """Returns the target's new state, and the entries that were added."""
    maps, unknown = dict(found.maps), [(s, ms) for s, ms in _requests(found) if ms - found.maps[s].ms]
    for kernels in filter(None, remote.each(partial(_fetch_map, remote, found.target.stack.fingerprint), unknown)):
        maps[kernels.shape] |= kernels
    known = inspect_cache(writer.cache, found.target, maps)
    wanted = {e: source for e, source in known.sources.items() if owns(source) and not known.health[e].usable}

    def add(entry: str) -> bool:
        files = fetch_entry(remote, entry, wanted[entry])
        return files is not None and writer.publish(entry, files)

    added = {entry for entry, new in zip(wanted, remote.each(add, wanted), strict=True) if new}
    return inspect_cache(writer.cache, found.target, maps), added


def upload(remote: Remote, cache: Cache, inspections: list[Inspection], pointers: Iterable[Pointer], ask: bool) -> int:
    """What the store was seen to lack and, with `ask`, whatever else it lacks. Returns the number of entries."""
    sources = {e: source for found in inspections for e, source in found.sources.items() if found.health[e].usable}

    def packed(entry: str) -> bytes | None:
        health, files = entries.examine(cache.locate(entry), sources[entry])
        whole = files if health.state == "sound" else entries.with_checksum(entry, files)
        return archive.pack(Contents({entry: whole})) if health.usable else None

    uploaded = sum(remote.each(lambda entry: remote.offer(f"entries/{entry}", partial(packed, entry), ask), sources))
    small: dict[str, Callable[[], bytes]] = {f"index/{pointer.key}": pointer.to_bytes for pointer in pointers}
    for found in inspections:
        fingerprint = found.target.stack.fingerprint
        for shape, ms in _requests(found):
            if shape in found.maps and found.maps[shape].exact:
                manifest = Manifest(fingerprint, "", (found.maps[shape].within(ms),))
                small[f"shapes/{key_for(fingerprint, {shape: ms})}"] = partial(archive.pack, Contents({}, [manifest]))
    remote.each(lambda name: remote.offer(name, small[name], ask), small)
    return uploaded


def fetch_rehearsal(remote: Remote, key: str) -> Rehearsal | None:
    return _get(remote, f"rehearsals/{key}", lambda stored: [r for r in stored.rehearsals if key in (r.key, r.server)])


def upload_rehearsal(remote: Remote, rehearsal: Rehearsal, ask: bool) -> None:
    packed = partial(archive.pack, Contents(rehearsals=[rehearsal]))
    if remote.offer(f"rehearsals/{rehearsal.key}", packed, ask):
        remote.distrust(f"rehearsals/{rehearsal.server}")
        remote.offer(f"rehearsals/{rehearsal.server}", packed, ask)


def fetch_units(remote: Remote, key: str) -> Contents | None:
    return _get(remote, f"jits/{key}", lambda stored: [stored for listed in stored.inventories if listed.key == key])


def upload_units(remote: Remote, inventory: Inventory, ask: bool) -> None:
    def packed() -> bytes | None:
        examined = {unit: unit.examine() for unit in inventory.units}
        units = {unit: files for unit, (_, files) in examined.items()}
        whole = all(health.usable for health, _ in examined.values())
        return archive.pack(Contents(inventories=[inventory], units=units)) if whole else None

    remote.offer(f"jits/{inventory.key}", packed, ask)
