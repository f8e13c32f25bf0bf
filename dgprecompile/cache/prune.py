"""Removes what no server needs. It touches only cache entries and files of our own."""

import re
import shutil
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from dgprecompile.cache import entries
from dgprecompile.cache.files import explained, size_of
from dgprecompile.cache.manifests import NewerFormatError, sources_of
from dgprecompile.cache.store import Cache, list_folder
from dgprecompile.cache.writer import Writer, in_use
from dgprecompile.core.errors import BakeError

_ABANDONED_SECONDS = 3600
_DEEP_GEMM_FILES = {*entries.FILES, "kernel.ptx", "kernel.sass"}
_DEEP_GEMM_TEMPORARY = re.compile(r"[0-9]+(-[0-9a-f]+)+")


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


def find_leftovers(cache: Cache, unused: bool) -> list[Leftover]:
    found: dict[Path, str] = {}
    running = [path for path in _children(cache.staging_folder) if in_use(path)]
    found.update(
        (path, "left by a bake that was stopped") for path in _children(cache.staging_folder) if path not in running
    )
    found.update((path, "damaged, and set aside") for path in _children(cache.quarantine_folder))
    for path in _children(cache.root / "tmp"):
        ours = _DEEP_GEMM_TEMPORARY.fullmatch(path.name) and _only_kernel_files(path)
        if ours and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
            found[path] = "left by a compile of DeepGEMM's that was stopped"

    manifests, unusable = cache.manifests()
    damaged = [path for path, problem in unusable.items() if type(problem) is ValueError]
    found.update((path, "a damaged manifest") for path in damaged if path.parent == cache.manifests_folder)
    if unused:
        if running:
            raise BakeError(
                f"a bake is running in {cache.root}, and its kernels have no manifest yet. Try again later."
            )
        for path, problem in unusable.items():
            remedy = "" if isinstance(problem, NewerFormatError) else " Bake again, or prune without --unused first."
            raise BakeError(f"cannot tell which kernels are needed: {path} {problem}.{remedy}")
        needed = sources_of(manifests)
        spare = (cache.entries_folder / name for name in cache.entry_names() if name not in needed)
        found.update((path, "no manifest needs it") for path in spare if _only_kernel_files(path))
    return [Leftover(path, reason, size_of(path)) for path, reason in found.items()]


def remove(cache: Cache, leftovers: list[Leftover]) -> None:
    unused = [leftover.path for leftover in leftovers if leftover.path.parent == cache.entries_folder]
    with explained(cache.root):
        for path in (leftover.path for leftover in leftovers if leftover.path not in unused):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        if unused:
            # Half an entry is fatal to the old JIT, so each one leaves in one rename.
            with Writer(cache) as writer:
                for path in unused:
                    path.rename(writer.folder / uuid.uuid4().hex)
