"""Makes artifacts work where they now are. Some JITs need files that hold their own paths, and most need to write."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from dgprecompile.cache.artifacts import OURS, Artifact
from dgprecompile.cache.files import make_folder, replacing
from dgprecompile.cache.roots import made_at_import
from dgprecompile.engines import ENGINES
from dgprecompile.jits import JITS

# A JIT replaces these whole. It may rewrite any other file in place, which it could not do through a link.
_LINKED = (".so", ".o", ".cubin", ".source", ".ttir", ".ttgir", ".llir", ".ptx")


def misplaced(artifact: Artifact) -> dict[Path, object]:
    """The files that the JIT needs in order to find it here, and that are absent or say something else."""
    wrong = {}
    for path, wanted in JITS[artifact.jit].pointers_to(artifact.folder).items():
        with suppress(OSError, ValueError):
            if (found := json.loads(path.read_bytes())) == wanted or _resolved(found) == _resolved(wanted):
                continue
        wrong[path] = wanted
    return wrong


def _resolved(value: object) -> object:
    """A JSON value with the links in its paths resolved, since one folder may have several names."""
    if isinstance(value, dict):
        return {name: _resolved(inner) for name, inner in value.items()}
    return os.path.realpath(value) if isinstance(value, str) and os.path.isabs(value) else value


def mend(artifact: Artifact) -> None:
    """Write the files through which the JIT finds an artifact where it now is. Raises OSError."""
    for path, wanted in misplaced(artifact).items():
        if path.is_symlink():  # as `cp -rs` leaves it, and the original is not ours to change
            path.unlink(missing_ok=True)
        with replacing(path) as stream:
            stream.write(json.dumps(wanted).encode())


def make_room(engine: str, variables: Mapping[str, str]) -> None:
    """Make the folder without which an engine could not be imported once these caches are read-only."""
    if folder := made_at_import(ENGINES[engine], variables):
        with suppress(OSError):
            make_folder(folder)


def mirror(source: Path, target: Path) -> None:
    """Fill a writable folder with the files of another, and link to the compiled ones. Processes may do so at once."""
    ignored = shutil.ignore_patterns(OURS, "*.lock", "*.log")
    for parent, folders, names in os.walk(source):
        skipped, place = ignored(parent, folders + names), target / os.path.relpath(parent, source)
        folders[:] = set(folders) - skipped
        place.mkdir(parents=True, exist_ok=True)
        for name in set(names) - skipped - set(os.listdir(place)):
            with suppress(FileExistsError, FileNotFoundError, PermissionError):
                if name.endswith(_LINKED):
                    (place / name).symlink_to(Path(parent, name))
                else:
                    shutil.copyfile(Path(parent, name), partial := place / f".{os.urandom(8).hex()}")
                    partial.replace(place / name)
