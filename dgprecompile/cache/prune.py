"""Removes what no server needs. It touches only artifacts and files of our own."""

import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.cache import index, staging
from dgprecompile.cache.artifacts import OURS, Artifact, examine, scan
from dgprecompile.cache.files import explained, list_folder, size_of
from dgprecompile.cache.holdings import Holdings
from dgprecompile.cache.inventories import INVENTORIES, Inventory
from dgprecompile.cache.learned import INVENTORY_KINDS
from dgprecompile.cache.local import RECORDS, Cache
from dgprecompile.cache.manifests import MANIFESTS, Manifest
from dgprecompile.cache.records import Kind, NewerFormatError
from dgprecompile.cache.rehearsals import REHEARSALS
from dgprecompile.cache.users import users_of
from dgprecompile.cache.writer import Writer
from dgprecompile.core.errors import BakeError
from dgprecompile.jits import JITS
from dgprecompile.jits.protocol import SEAL

_ABANDONED_SECONDS = 3600
# Ends the name of a damaged list that was set aside. Until it is baked again, any artifact may be one of its own.
_SET_ASIDE = ".damaged"
_LISTS: tuple[Kind[Any], ...] = (MANIFESTS, INVENTORIES)
_DEEP_GEMM_TEMPORARY = re.compile(r"[0-9]+(-[0-9a-f]+)+")

# Given what a cache holds, and the size of each artifact that would stay: the records that go, and why.
Retire = Callable[[Holdings, Mapping[Artifact, int]], dict[Path, str]]


class Leftover(NamedTuple):
    path: Path
    reason: str
    size: int


class Pruner:
    """Prunes a cache, and the other JITs' in `roots`. `usual` are caches that use those without having registered."""

    def __init__(self, cache: Cache, roots: Collection[tuple[str, Path]], usual: Collection[Path]) -> None:
        self._cache, self._own = cache, cache.root.resolve()
        users = {(jit, root): users_of(root) | {path.resolve() for path in usual} for jit, root in roots}
        # A copy of a cache leaves the folders of the original alone.
        self._users = {place: found for place, found in users.items() if self._own in found}
        self._roots = {cache.root, *(root for _, root in self._users)}

    def prune(self, unused: bool, dry_run: bool, retire: Retire | None = None) -> list[Leftover]:
        """Remove leftovers and what is retired or unused. Returns what was removed, or would be."""
        cache = self._cache
        spare, leftovers = self._spare(unused, retire) if unused or retire else {}, self._leftovers()
        with_secrets = [
            Leftover(path, f"holds the value of {', '.join(found.withheld)}; a copy without it is kept", size_of(path))
            for path, found in Cache(cache.root).files(MANIFESTS).items()
            if isinstance(found, Manifest) and found.withheld
        ]
        if dry_run:
            return [*leftovers, *spare, *with_secrets]
        with explained(cache.root):
            for leftover in leftovers:
                self._remove(leftover.path)
            if spare:
                with Writer(cache, pruning=True) as writer:
                    for root in set(spare.values()):
                        writer.staging(root)
                    spare = self._spare(unused, retire)  # again, now that new writers wait for us
                    for leftover, root in spare.items():
                        writer.remove(leftover.path, root)
            for pointer in index.dangling(cache):
                pointer.unlink(missing_ok=True)
            if with_secrets:
                with Writer(cache) as writer:
                    writer.remove_withheld_values()
        return [*leftovers, *spare, *with_secrets]

    def _leftovers(self) -> list[Leftover]:
        cache, found = Cache(self._cache.root), dict[Path, str]()
        for root in self._roots:
            stopped = (path for path in _children(staging.folder_in(root)) if not staging.in_use(path))
            found |= dict.fromkeys(stopped, "left by a bake that was stopped")
            found |= dict.fromkeys(_children(root / OURS / "quarantine"), "damaged, and set aside")
        for path in _children(cache.root / "tmp"):
            with suppress(FileNotFoundError):  # the compile has just finished
                ours = _DEEP_GEMM_TEMPORARY.fullmatch(path.name) and _holds_only_a_kernel(path)
                if ours and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    found[path] = "left by a compile of DeepGEMM's that was stopped"
        for kind in RECORDS[:-1]:  # a bake whose outcome cannot be read may have failed
            found |= {path: f"a damaged {kind.title}" for path, e in cache.files(kind).items() if type(e) is ValueError}
        found |= {path: "a damaged record that has been baked again" for path, again in self._set_aside() if again}
        logs = (path for path in _children(cache.folder_of(REHEARSALS)) if path.suffix == ".log")
        found |= dict.fromkeys(logs, "the log of a failed rehearsal")
        return [Leftover(path, reason, size_of(path)) for path, reason in found.items() if os.path.lexists(path)]

    def _set_aside(self) -> list[tuple[Path, bool]]:
        """Each damaged manifest or inventory that was set aside, and whether its key has been baked again."""
        return [
            (path, bool(self._cache.kept(kind, re.sub(r"(-[0-9a-f]{8})?\.json$", "", path.stem))))
            for kind in _LISTS
            for path in _children(self._cache.folder_of(kind))
            if path.suffix == _SET_ASIDE
        ]

    def _spare(self, unused: bool, retire: Retire | None) -> dict[Leftover, Path]:
        """The records that are retired, and then the artifacts that can go, each with its root."""
        # In this order: whoever published an artifact that we see is either still running, or has saved its record.
        cache = self._cache
        present = [*map(cache.own, cache.entry_names()), *(found for place in self._users for found in scan(*place))]
        for root in self._roots:
            if any(staging.in_use(p) for p in _children(staging.folder_in(root)) if p.suffix != staging.PRUNING):
                raise BakeError(f"a bake is running in {root}, and its kernels have no manifest yet. Try again later.")
        held = Holdings(cache)
        damaged = {path: ValueError("is damaged") for path, again in self._set_aside() if not again}
        _require_readable({**held.unusable, **damaged})
        listed = held.needs(*held.records.values())
        sizes = {found: size_of(found.folder) for found in present if found in listed or not unused} if retire else {}
        retired = {p: why for p, why in retire(held, sizes).items() if p.is_relative_to(cache.root)} if retire else {}
        needed = {*held.needs(*(r for path, r in held.records.items() if path not in retired)), *self._theirs()}
        retired |= dict.fromkeys(held.unused_rehearsals(retired), "a rehearsal that no deployment uses")
        spare = {Leftover(path, why, size_of(path)): cache.root for path, why in retired.items()}
        for found in present:
            if found not in needed and (unused or found in listed) and _is_only_ours(found, found in listed):
                spare[Leftover(found.folder, "no deployment needs it", size_of(found.folder))] = found.root
        return spare

    def _theirs(self) -> set[Artifact]:
        """What other caches list in the folders that this one shares with them."""
        needed: set[Artifact] = set()
        for (jit, root), users in self._users.items():
            for files in (Cache(user).files(kind) for user in users - {self._own} for kind in INVENTORY_KINDS):
                _require_readable({path: found for path, found in files.items() if isinstance(found, Exception)})
                listings = (found.jits.get(jit) for found in files.values() if isinstance(found, Inventory))
                needed.update(Artifact(jit, root, key) for listing in listings if listing for key in listing.keys)
        return needed

    def _remove(self, path: Path) -> None:
        """Remove a leftover, or set a damaged record aside. A watchdog or another prune may be removing it too."""
        while os.path.lexists(path):
            with suppress(FileNotFoundError):
                if path.suffix == ".json" and path.parent in map(self._cache.folder_of, _LISTS):
                    path.replace(path.with_name(path.name + _SET_ASIDE))
                elif path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
                return


def _require_readable(problems: Mapping[Path, Exception]) -> None:
    for path, problem in problems.items():
        remedy = " Bake its deployment again, or delete that file if its kernels may go."
        raise BakeError(
            f"cannot tell which kernels are needed: {path} {problem}."
            + ("" if isinstance(problem, NewerFormatError) else remedy)
        )


def _is_only_ours(artifact: Artifact, listed: bool) -> bool:
    """Whether an artifact holds nothing that a user or a server has added."""
    if artifact.jit == "deep_gemm":
        return _holds_only_a_kernel(artifact.folder)
    health, jit = examine(artifact), JITS[artifact.jit]
    names = (str(path.relative_to(artifact.folder)) for path in artifact.folder.rglob("*") if path.is_file())
    return all(name in (SEAL, *health.sums) or not jit.is_sealed(name) for name in names) if health.usable else listed


def _holds_only_a_kernel(folder: Path) -> bool:
    names = set(list_folder(folder)) - {SEAL, "kernel.ptx", "kernel.sass"}
    return folder.is_dir() and not folder.is_symlink() and all(map(JITS["deep_gemm"].is_sealed, names))


def _children(folder: Path) -> list[Path]:
    """The paths in a folder; none if it is a link, since what it points to is not ours."""
    return [] if folder.is_symlink() else [folder / name for name in list_folder(folder)]
