"""Reads a cache folder.

cache/ENTRY/                DeepGEMM's own layout: only finished entries
dgprecompile/manifests/     what each bake found
dgprecompile/bakes/         how each deployment's last bake ended
dgprecompile/rehearsals/    what the engine called in each rehearsal, and the log of one that failed
dgprecompile/jits/          an inventory of the other JITs' caches for each deployment, and which units we wrote
dgprecompile/index/         pointers to entries, by what decides their machine code
dgprecompile/staging/       files on their way in, a folder for each running bake
dgprecompile/quarantine/    damaged entries that were set aside
dgprecompile/lock           names the bake whose turn it is
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from dgprecompile.cache import entries
from dgprecompile.cache.entries import Health
from dgprecompile.cache.manifests import FILE_NAME, Manifest, key_for
from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.core.fingerprint import Fingerprint
from dgprecompile.core.jits import Jit
from dgprecompile.core.kernels import ENTRY_NAME, KernelMap
from dgprecompile.core.warmup import MSet, Shape


def list_folder(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise SetupError(f"cannot read {folder}: {error.strerror}. Give this user read access to it.") from None


class Cache:
    """`others` are further roots that DeepGEMM reads but does not write to."""

    def __init__(self, root: str | Path, others: Sequence[str | Path] = ()) -> None:
        self.root = Path(os.path.abspath(root))
        self.others = [Cache(other) for other in others]
        self.entries_folder = self.root / "cache"
        self.ours = self.root / "dgprecompile"
        self.manifests_folder = self.ours / "manifests"
        self.outcomes_folder = self.ours / "bakes"
        self.rehearsals_folder = self.ours / "rehearsals"
        self.inventories_folder = self.ours / "jits"
        self.written_folder = self.inventories_folder / "written"
        self.index_folder = self.ours / "index"
        self.staging_folder = self.ours / "staging"
        self.quarantine_folder = self.ours / "quarantine"

    @classmethod
    def open(cls, setting: str | Path, jit: Jit) -> Cache:
        roots = str(setting).split(":") if jit.several_roots else [str(setting)]
        if not all(roots):
            raise InputError(
                f"the cache folder is {str(setting)!r}; expected a path, or paths joined by single colons."
            )
        first, *others = (os.path.expanduser(root) for root in roots)
        return cls(first, others)

    @property
    def setting(self) -> str:
        """The value of DG_JIT_CACHE_DIR that leads here."""
        return ":".join(str(cache.root) for cache in (self, *self.others))

    def entry_names(self) -> list[str]:
        return [name for name in list_folder(self.entries_folder) if ENTRY_NAME.fullmatch(name)]

    def reachable_names(self) -> list[str]:
        """The entries of every root that DeepGEMM reads."""
        return sorted({name for cache in (self, *self.others) for name in cache.entry_names()})

    def locate(self, entry: str) -> Path:
        """The copy that DeepGEMM would take."""
        places = [cache.entries_folder / entry for cache in (self, *self.others)]
        return next((place for place in places if os.path.lexists(place)), places[0]) if self.others else places[0]

    def inspect(self, sources: Mapping[str, str | None]) -> dict[str, Health]:
        return {entry: entries.inspect(self.locate(entry), source) for entry, source in sources.items()}

    def manifest_files(self, prefix: str = "") -> dict[Path, Manifest | Exception]:
        """Those whose names start with `prefix`: each one's contents, or why it cannot be used."""
        found: dict[Path, Manifest | Exception] = {}
        for folder in (cache.manifests_folder for cache in (self, *self.others)):
            for name in list_folder(folder):
                if name.startswith(prefix) and FILE_NAME.fullmatch(name):
                    try:
                        found[folder / name] = Manifest.from_bytes((folder / name).read_bytes())
                    except FileNotFoundError:
                        continue
                    except (OSError, ValueError) as problem:
                        found[folder / name] = problem
        return found

    def manifests(self, prefix: str = "") -> tuple[list[Manifest], dict[Path, Exception]]:
        """Those whose names start with `prefix`, and the files among them that cannot be used."""
        files = self.manifest_files(prefix)
        unusable = {path: found for path, found in files.items() if isinstance(found, Exception)}
        return [found for found in files.values() if isinstance(found, Manifest)], unusable

    def known(self, fingerprint: Fingerprint, requests: Mapping[Shape, MSet]) -> dict[Shape, KernelMap]:
        """As much of each request as bakes under the same fingerprint have already discovered."""
        maps = {shape: KernelMap(shape) for shape in requests}
        # The likeliest files first. One with withheld variables has a name that no fingerprint leads to.
        for prefix in (key_for(fingerprint, requests), fingerprint.key, ""):
            for manifest in self.manifests(prefix)[0]:
                for found in manifest.maps if manifest.fingerprint == fingerprint else ():
                    if found.shape in maps and requests[found.shape] - maps[found.shape].ms:
                        maps[found.shape] |= found.within(requests[found.shape])
            if not any(ms - maps[shape].ms for shape, ms in requests.items()):
                break
        return maps
