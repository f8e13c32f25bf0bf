"""Removes what no server needs. It touches only cache entries and files of our own."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dgprecompile.cache import entries, index, inventories, rehearsals
from dgprecompile.cache.files import explained, size_of
from dgprecompile.cache.inventories import Inventory
from dgprecompile.cache.manifests import Manifest, NewerFormatError, sources_of
from dgprecompile.cache.staging import PRUNING, in_use
from dgprecompile.cache.store import Cache, list_folder
from dgprecompile.cache.units import StoredUnit
from dgprecompile.cache.writer import Writer
from dgprecompile.core.errors import BakeError

_ABANDONED_SECONDS = 3600
# Ends the name of a damaged manifest that was set aside. Until it is baked again, any kernel may be one of its own.
_SET_ASIDE = ".damaged"
_DEEP_GEMM_FILES = {*entries.FILES, "kernel.ptx", "kernel.sass"}
_DEEP_GEMM_TEMPORARY = re.compile(r"[0-9]+(-[0-9a-f]+)+")


# Given every manifest, the files of those that may go, and each entry's size: which do go, and why.
Retire = Callable[[Mapping[Path, Manifest], Sequence[Path], Mapping[str, int]], dict[Path, str]]


@dataclass(frozen=True)
class Leftover:
    path: Path
    reason: str
    size: int


def _only_kernel_files(folder: Path) -> bool:
    return folder.is_dir() and not folder.is_symlink() and set(list_folder(folder)) <= _DEEP_GEMM_FILES


def _children(folder: Path) -> list[Path]:
    """None of a folder that is a link: what it points to is not ours."""
    return [] if folder.is_symlink() else [folder / name for name in list_folder(folder)]


def prune(cache: Cache, unused: bool, dry_run: bool, retire: Retire | None = None) -> list[Leftover]:
    """Returns what was removed, or would be."""
    spare, leftovers = _spare(cache, unused, retire) if unused or retire else [], _leftovers(cache)
    telling = [
        Leftover(path, f"holds the value of {', '.join(found.withheld)}; a copy without it is kept", size_of(path))
        for path, found in Cache(cache.root).manifest_files().items()
        if isinstance(found, Manifest) and found.withheld
    ]
    others = _unused_units(cache) if unused else {}
    gone = [Leftover(u.folder, f"no inventory needs it of {u.jit}", size_of(u.folder)) for u in others.values() if u]
    if dry_run:
        return leftovers + spare + gone + telling
    with explained(cache.root):
        for leftover in leftovers:
            _remove(leftover.path, cache)
        if spare:
            with Writer(cache, pruning=True) as writer:
                spare = _spare(cache, unused, retire)  # again, now that new writers wait for us
                for leftover in spare:
                    # Half an entry is fatal to the old JIT, so each one leaves in one rename.
                    with suppress(FileNotFoundError):
                        leftover.path.rename(writer.folder / uuid.uuid4().hex)
        for pointer in index.dangling(cache):
            pointer.unlink(missing_ok=True)
        for note, unit in others.items():
            if unit:
                unit.remove()
            note.unlink(missing_ok=True)
        if telling:
            with Writer(cache) as writer:
                writer.remove_withheld_values()
    return leftovers + spare + gone + telling


def _leftovers(cache: Cache) -> list[Leftover]:
    found = {path: "left by a bake that was stopped" for path in _children(cache.staging_folder) if not in_use(path)}
    found.update((path, "damaged, and set aside") for path in _children(cache.quarantine_folder))
    for path in _children(cache.root / "tmp"):
        with suppress(FileNotFoundError):  # the compile has just finished
            ours = _DEEP_GEMM_TEMPORARY.fullmatch(path.name) and _only_kernel_files(path)
            if ours and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                found[path] = "left by a compile of DeepGEMM's that was stopped"
    files = Cache(cache.root).manifest_files()
    found.update((path, "a damaged manifest") for path, problem in files.items() if type(problem) is ValueError)
    for path in _children(cache.manifests_folder):
        if path.suffix == _SET_ASIDE and isinstance(files.get(path.with_suffix("")), Manifest):
            found[path] = "a damaged manifest that has been baked again"
    found.update((p, "the log of a failed rehearsal") for p in _children(cache.rehearsals_folder) if p.suffix == ".log")
    kept = rehearsals.files(Cache(cache.root))
    found.update((path, "a damaged rehearsal") for path, problem in kept.items() if type(problem) is ValueError)
    return [Leftover(path, reason, size_of(path)) for path, reason in found.items() if os.path.lexists(path)]


def _spare(cache: Cache, unused: bool, retire: Retire | None) -> list[Leftover]:
    """The manifests that are retired, and then the kernels that can go."""
    # In this order: whoever published a listed entry is either still running, or has saved its manifest.
    names = cache.entry_names()
    if any(in_use(path) for path in _children(cache.staging_folder) if path.suffix != PRUNING):
        raise BakeError(f"a bake is running in {cache.root}, and its kernels have no manifest yet. Try again later.")
    files = cache.manifest_files()
    problems = {path: found for path, found in files.items() if isinstance(found, Exception)}
    for path in _children(cache.manifests_folder):
        if path.suffix == _SET_ASIDE and path.with_suffix("") not in files:
            problems[path] = ValueError("is damaged")
    for path, problem in problems.items():
        remedy = " Bake its deployment again, or delete that file if its kernels may go."
        raise BakeError(
            f"cannot tell which kernels are needed: {path} {problem}."
            + ("" if isinstance(problem, NewerFormatError) else remedy)
        )
    manifests = {path: found for path, found in files.items() if isinstance(found, Manifest)}
    claimed = sources_of(manifests.values())
    retired: Mapping[Path, str] = {}
    if retire:
        sizes = {name: size_of(cache.entries_folder / name) for name in names if name in claimed or not unused}
        retired = retire(manifests, [path for path in manifests if path.parent == cache.manifests_folder], sizes)
    needed = sources_of(found for path, found in manifests.items() if path not in retired)
    spare = (cache.entries_folder / name for name in names if name not in needed and (unused or name in claimed))
    return [
        *(Leftover(path, reason, size_of(path)) for path, reason in retired.items()),
        *(Leftover(path, "no manifest needs it", size_of(path)) for path in spare if _only_kernel_files(path)),
    ]


def _unused_units(cache: Cache) -> dict[Path, StoredUnit | None]:
    """By the note that says that we wrote it. None for one that is gone, or that something else has written to."""
    listed = inventories.files(cache)
    for path, problem in listed.items():
        if isinstance(problem, Exception):
            raise BakeError(
                f"cannot tell which kernels of other JITs are needed: {path} {problem}. Bake its deployment again "
                "with --all-jits, or delete that file if they may go."
            )
    needed = {unit for found in listed.values() if isinstance(found, Inventory) for unit in found.units}
    spare = {note: unit for note, unit in inventories.written(cache).items() if unit not in needed}
    return {note: unit if unit.is_untouched() else None for note, unit in spare.items()}


def _remove(path: Path, cache: Cache) -> None:
    """A bake's watchdog, or another prune, may be removing the same files."""
    while os.path.lexists(path):
        with suppress(FileNotFoundError):
            if path.parent == cache.manifests_folder and path.suffix != _SET_ASIDE:
                path.replace(path.with_name(path.name + _SET_ASIDE))
            elif path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
            return
