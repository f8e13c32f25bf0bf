"""Reads a cache folder: DeepGEMM's entries, and the records of every JIT's artifacts.

cache/ENTRY/                DeepGEMM's own layout: only finished entries
dgprecompile/manifests/     each deployment's DeepGEMM kernels
dgprecompile/jits/          each deployment's artifacts of the other JITs
dgprecompile/learned/       what each deployment's live servers have compiled or tuned besides
dgprecompile/bakes/         how each deployment's last bake ended
dgprecompile/rehearsals/    what the engine called in each rehearsal, and the log of one that failed
dgprecompile/index/         pointers to entries, by what decides their machine code
dgprecompile/lock           names the bake whose turn it is

Every JIT's cache has these:

dgprecompile/staging/       files on their way in, a folder for each running bake
dgprecompile/quarantine/    damaged artifacts that were set aside
dgprecompile/users/         in those of the other JITs, the caches whose inventories list artifacts there
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dgprecompile.cache.artifacts import OURS, Artifact, Health, examine
from dgprecompile.cache.files import list_folder
from dgprecompile.cache.inventories import INVENTORIES
from dgprecompile.cache.learned import LEARNED
from dgprecompile.cache.manifests import MANIFESTS, key_for
from dgprecompile.cache.outcomes import OUTCOMES
from dgprecompile.cache.records import Kind, R
from dgprecompile.cache.rehearsals import REHEARSALS
from dgprecompile.cache.tables import TABLES
from dgprecompile.core.fingerprint import Fingerprint
from dgprecompile.core.kernels import ENTRY_NAME, KernelMap
from dgprecompile.core.warmup import MSet, Shape

# In the order in which they are saved: an outcome says that the others are there.
RECORDS: tuple[Kind[Any], ...] = (REHEARSALS, INVENTORIES, LEARNED, MANIFESTS, TABLES, OUTCOMES)


class Cache:
    """A cache folder. `others` are further roots that DeepGEMM reads but does not write to."""

    def __init__(self, root: str | Path, others: Sequence[str | Path] = ()) -> None:
        self.root = Path(os.path.abspath(root))
        self.others = [Cache(other) for other in others]
        self.entries_folder = self.root / "cache"
        self.ours = self.root / OURS
        self.index_folder = self.ours / "index"

    @property
    def setting(self) -> str:
        """The value of DG_JIT_CACHE_DIR that leads here."""
        return ":".join(str(cache.root) for cache in (self, *self.others))

    def entry_names(self) -> list[str]:
        return [name for name in list_folder(self.entries_folder) if ENTRY_NAME.fullmatch(name)]

    def reachable_names(self) -> list[str]:
        """The entries of every root that DeepGEMM reads."""
        return sorted({name for cache in (self, *self.others) for name in cache.entry_names()})

    def own(self, entry: str) -> Artifact:
        """An entry's place in the first root."""
        return Artifact("deep_gemm", self.root, f"cache/{entry}")

    def locate(self, entry: str) -> Artifact:
        """The copy of an entry that DeepGEMM would take."""
        places = [cache.own(entry) for cache in (self, *self.others)]
        return next((p for p in places if os.path.lexists(p.folder)), places[0]) if self.others else places[0]

    def inspect(self, sources: Mapping[str, str]) -> dict[str, Health]:
        """The health of entries, each given with the digest of its source."""
        return {entry: examine(self.locate(entry), {"kernel.cu": source}) for entry, source in sources.items()}

    def folder_of(self, kind: Kind[Any]) -> Path:
        return kind.home() if kind.home else self.ours / kind.folder

    def files(self, kind: Kind[R], key: str = "") -> dict[Path, R | Exception]:
        """The records that have `key` in their names: each one's contents, or why it cannot be used."""
        found: dict[Path, R | Exception] = {}
        for folder in (cache.folder_of(kind) for cache in (self, *self.others)):
            # A home that this user cannot enter is no fault of the cache.
            for name in list_folder(folder) if not kind.home or os.access(folder, os.R_OK) else ():
                if key in name and kind.is_file_name(name):
                    try:
                        found[folder / name] = kind.decode((folder / name).read_bytes())
                    except FileNotFoundError:  # it has just been replaced
                        continue
                    except (OSError, ValueError) as problem:
                        found[folder / name] = problem
        return found

    def kept(self, kind: Kind[R], key: str = "") -> list[R]:
        """The usable records that have `key` in their names. Where two roots have one name, the first counts."""
        usable = [found for found in self.files(kind, key).values() if not isinstance(found, Exception)]
        return list({kind.name_of(record): record for record in reversed(usable)}.values())[::-1]

    def known(self, fingerprint: Fingerprint, requests: Mapping[Shape, MSet]) -> dict[Shape, KernelMap]:
        """As much of each request as bakes under the same fingerprint have already discovered."""
        maps = {shape: KernelMap(shape) for shape in requests}
        # The likeliest files first. One with withheld variables has a name that no fingerprint leads to.
        for key in (key_for(fingerprint, requests), fingerprint.key, ""):
            for manifest in self.kept(MANIFESTS, key):
                for found in manifest.maps if manifest.fingerprint == fingerprint else ():
                    if found.shape in maps and requests[found.shape] - maps[found.shape].ms:
                        maps[found.shape] |= found.within(requests[found.shape])
            if not any(ms - maps[shape].ms for shape, ms in requests.items()):
                break
        return maps
