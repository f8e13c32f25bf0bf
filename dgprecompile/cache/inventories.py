"""An inventory lists the units that one deployment needs from the other JITs, as a manifest does for DeepGEMM."""

import json
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from dgprecompile.cache.entries import Health
from dgprecompile.cache.manifests import NewerFormatError
from dgprecompile.cache.store import Cache, list_folder
from dgprecompile.cache.units import INNER_PATH, StoredUnit
from dgprecompile.core.fingerprint import digest
from dgprecompile.engines import ENGINES
from dgprecompile.jits import JITS

FORMAT = 1

_KEY = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True)
class Share:
    """One JIT's part."""

    folder: str | None = None
    units: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    skipped: str | None = None


@dataclass(frozen=True)
class Inventory:
    key: str
    engine: str
    deployment: str
    jits: dict[str, Share]

    @property
    def units(self) -> list[StoredUnit]:
        return [StoredUnit(jit, str(share.folder), name) for jit, share in self.jits.items() for name in share.units]

    def moved_to(self, folders: Mapping[str, str]) -> "Inventory":
        return replace(self, jits={jit: replace(share, folder=folders.get(jit)) for jit, share in self.jits.items()})

    def to_json(self) -> dict[str, Any]:
        body = {"format": FORMAT, **asdict(self)}
        return {**body, "sha256": digest(body)}

    @classmethod
    def from_json(cls, data: Any) -> "Inventory":
        """Raises ValueError, with a phrase that says what is wrong."""
        try:
            body = {name: value for name, value in data.items() if name != "sha256"}
            if body["format"] > FORMAT:
                raise NewerFormatError(f"has format {body['format']}, and this release reads {FORMAT}: upgrade")
            shares = {jit: Share(**share) for jit, share in body["jits"].items()}
            found = cls(body["key"], body["engine"], body["deployment"], shares)
            known = _KEY.fullmatch(found.key) and found.engine in ENGINES and shares.keys() <= JITS.keys()
            inside = all(INNER_PATH.fullmatch(unit.name) and Path(unit.root).is_absolute() for unit in found.units)
            if known and inside and data["sha256"] == digest(body):
                return found
        except (KeyError, TypeError, AttributeError):
            pass
        raise ValueError("is damaged")


def files(cache: Cache, key: str = "") -> dict[Path, Inventory | Exception]:
    """Each file's contents, or why it cannot be used."""
    found: dict[Path, Inventory | Exception] = {}
    for folder in (root.inventories_folder for root in (cache, *cache.others)):
        for path in (folder / name for name in list_folder(folder) if name.startswith(key)):
            if path.suffix == ".json" and _KEY.fullmatch(path.stem):
                try:
                    found[path] = Inventory.from_json(json.loads(path.read_bytes()))
                except NewerFormatError as problem:
                    found[path] = problem
                except (OSError, ValueError, RecursionError):
                    found[path] = ValueError("is damaged")
    return found


def kept(cache: Cache, key: str = "") -> list[Inventory]:
    return [found for found in files(cache, key).values() if isinstance(found, Inventory)]


def health_of(inventories: Iterable[Inventory]) -> dict[StoredUnit, Health]:
    units = list(dict.fromkeys(unit for inventory in inventories for unit in inventory.units))
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(units, pool.map(StoredUnit.inspect, units), strict=True))


def written(cache: Cache) -> dict[Path, StoredUnit]:
    """The units that were made for this cache, by the file that says so. Any other was the server's own."""
    found = {}
    for path in (cache.written_folder / name for name in list_folder(cache.written_folder)):
        try:
            note = json.loads(path.read_bytes())
            unit = StoredUnit(note["jit"], note["root"], note["name"])
            if note["format"] == FORMAT and unit.jit in JITS and INNER_PATH.fullmatch(unit.name):
                found[path] = unit
        except (OSError, ValueError, KeyError, TypeError):
            continue
    return found
