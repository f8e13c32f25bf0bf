"""Notes in another JIT's cache which of our caches list its artifacts, so that pruning one spares the rest."""

import json
import os
from contextlib import suppress
from pathlib import Path

from dgprecompile.cache.artifacts import OURS
from dgprecompile.cache.files import explained, list_folder, make_folder, replacing
from dgprecompile.cache.local import Cache
from dgprecompile.core.fingerprint import digest

FORMAT = 1


def register(cache: Cache, root: Path) -> None:
    """Note that `cache` uses `root`, by a relative path, so that copies of the two folders refer to each other."""
    path = os.path.relpath(cache.root.resolve(), root.resolve())
    if not (note := root / OURS / "users" / digest(path)[:16]).exists():
        with explained(root), replacing(make_folder(note.parent, root) / note.name) as stream:
            stream.write(json.dumps({"format": FORMAT, "cache": path}).encode() + b"\n")


def users_of(root: Path) -> set[Path]:
    found = set()
    for name in list_folder(root / OURS / "users"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            found.add((root.resolve() / json.loads((root / OURS / "users" / name).read_bytes())["cache"]).resolve())
    return found
