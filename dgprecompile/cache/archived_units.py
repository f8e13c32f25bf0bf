"""The other JITs' part of an archive: inventories in its index, and the files of their units under `jits/JIT/`."""

import re
from collections.abc import Iterable, Mapping

from dgprecompile.cache import inventories, units
from dgprecompile.cache.entries import CHECKSUM_FILE
from dgprecompile.cache.inventories import Inventory
from dgprecompile.cache.store import Cache
from dgprecompile.cache.units import StoredUnit
from dgprecompile.core.errors import BakeError, InputError

MEMBER = re.compile(rf"jits/[a-z_]+/{units.INNER_PATH.pattern}")

Units = dict[StoredUnit, dict[str, bytes]]


def collect(cache: Cache) -> tuple[list[Inventory], Units]:
    """Anything missing or damaged is refused, since no shard holds a part of these."""
    listed = inventories.files(cache)
    for path, problem in listed.items():
        if isinstance(problem, Exception):
            raise BakeError(f"{path} {problem}. Bake again with --all-jits, or delete that file.")
    kept, found = {one.key: one for one in listed.values() if isinstance(one, Inventory)}, {}
    # An archive has one folder for each JIT.
    folders = {jit: share.folder for one in kept.values() for jit, share in one.jits.items() if share.folder}
    moved = [one.moved_to(folders) for _, one in sorted(kept.items())]
    for unit in (unit for one in moved for unit in one.units):
        health, found[unit] = unit.examine()
        if not health.usable:
            raise BakeError(
                f"{unit.folder} is {health.state}{f': {health.reason}' * bool(health.reason)}. Bake again with "
                f"--all-jits, or delete its inventory in {cache.inventories_folder}."
            )
    return moved, found


def members_of(found: Units) -> dict[str, bytes]:
    return {f"jits/{unit.jit}/{name}": data for unit, files in found.items() for name, data in files.items()}


def read(listed: Iterable[object], members: Mapping[str, bytes]) -> tuple[list[Inventory], Units]:
    """A member that no unit lists is never written."""
    try:
        kept = list(map(Inventory.from_json, listed))
    except ValueError as problem:
        raise InputError(f"holds an inventory that {problem}") from None
    found: Units = {}
    for unit in (unit for one in kept for unit in one.units):
        marker = f"{unit.name}/{CHECKSUM_FILE}"
        try:
            names = [marker, *units.checksums_in(members[f"jits/{unit.jit}/{marker}"])]
            found[unit] = {name: members[f"jits/{unit.jit}/{name}"] for name in names}
        except (KeyError, ValueError):
            raise InputError(f"lacks files of {unit.jit}'s {unit.name}") from None
        if not (health := units.judge(unit.name, found[unit])).usable:
            raise InputError(f"holds a damaged {unit.name} of {unit.jit}: {health.reason}")
    return kept, found
