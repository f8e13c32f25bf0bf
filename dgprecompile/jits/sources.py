"""Writes the files that we keep for a JIT, and checks that they and their sources are still as they were."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from dgprecompile.jits.protocol import SEAL


def checksum(path: str | Path) -> str | None:
    """A file's SHA-256, or None if it cannot be read. It is cached, since modules share most of their headers."""
    try:
        return _checksum(os.fspath(path), (stat := os.stat(path)).st_size, stat.st_ctime_ns)
    except OSError:
        return None


@cache
def _checksum(path: str, size: int, changed: int) -> str:
    with open(path, "rb") as stream:
        return hashlib.sha256(stream.read()).hexdigest()


def is_whole(file: Path) -> bool:
    """Whether a baked file matches its checksum. One that is cut off kills the process that loads it."""
    with suppress(OSError, ValueError, LookupError):
        sums = json.loads(file.with_name(SEAL).read_bytes())["sha256"]
        return checksum(file) in (sums[name] for name in sums if os.path.basename(name) == file.name)
    return False


def write(file: Path, fill: Callable[[Path], object]) -> None:
    """Write a file of an artifact in one step, since two builds may turn out to be the same."""
    file.parent.mkdir(parents=True, exist_ok=True)
    fill(partial := file.with_name(f"tmp.{os.getpid()}{file.suffix}"))
    partial.replace(file)


def first_change(sources: Iterable[Sequence[str]], roots: Mapping[str, Path | None]) -> str | None:
    """A message for the first source that has changed, or None.

    Each source is the name of a root, a path from there, and a SHA-256. Those in other roots are passed over.
    """
    for root, path, expected in sources:
        if (folder := roots.get(root)) and checksum(file := os.path.join(folder, path)) != expected:
            return f"it was built from another {file}"
    return None
