"""Units: the folders that we vouch for in the caches of other JITs. Each holds its own checksums, as an entry does."""

import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dgprecompile.cache.entries import CHECKSUM_FILE, Health
from dgprecompile.cache.files import make_folder, write_file, write_through
from dgprecompile.jits import JITS

FORMAT = 1

# A path that cannot leave the folder that it is joined to.
INNER_PATH = re.compile(r"(?!(.*/)?\.\.?(/|$))[^/\0\n]+(/[^/\0\n]+)*")


class StoredUnit(NamedTuple):
    jit: str
    root: str  # the JIT's cache. `name`, and the names of all files, are relative to it
    name: str

    @property
    def folder(self) -> Path:
        return Path(self.root, self.name)

    def listed(self) -> dict[str, str]:
        """Its files and their checksums. Raises OSError or ValueError."""
        return checksums_in((self.folder / CHECKSUM_FILE).read_bytes())

    def examine(self) -> tuple[Health, dict[str, bytes]]:
        if not (self.folder / CHECKSUM_FILE).exists():
            return Health("missing"), {}
        try:
            files = {name: Path(self.root, name).read_bytes() for name in self.listed()}
            files[f"{self.name}/{CHECKSUM_FILE}"] = (self.folder / CHECKSUM_FILE).read_bytes()
        except OSError as error:
            return Health("corrupt", f"{os.path.basename(error.filename)} cannot be read: {error.strerror}"), {}
        except ValueError:
            return Health("corrupt", f"{CHECKSUM_FILE} is damaged"), {}
        return judge(self.name, files), files

    def inspect(self) -> Health:
        health = self.examine()[0]
        stale = health.usable and JITS[self.jit].would_rebuild(self.folder)
        return (
            Health("missing", "it would be built again, since it was moved or its sources changed") if stale else health
        )

    def is_untouched(self) -> bool:
        """Whether it holds just what was sealed."""
        health, files = self.examine()
        own = (os.path.relpath(path, self.root) for path in self.folder.rglob("*") if not path.is_dir())
        return health.usable and files.keys() >= set(own)

    def seal(self, inputs: Iterable[str]) -> float:
        """Vouch for the files as they are. Returns when the last of its own was written."""
        own = [path for path in self.folder.rglob("*") if path.is_file() and path.name != CHECKSUM_FILE]
        files = {os.path.relpath(path, self.root): Path(path).read_bytes() for path in (*map(str, own), *inputs)}
        write_through(self.folder / CHECKSUM_FILE, _checksum_file(files))
        return max((path.stat().st_mtime for path in own if not path.name.endswith(".lock")), default=0)

    def publish(self, files: Mapping[str, bytes], baked_in: str) -> bool:
        """Returns False if the folder was there first, be it ours or the server's own."""
        if self.examine()[0].state == "corrupt":
            self.remove()
        if self.folder.is_dir() and any(self.folder.iterdir()):
            return False
        stamp, own = time.time_ns(), f"{self.name}/"
        files = JITS[self.jit].on_import(_without_checksum(self.name, files), baked_in, self.root, stamp)
        staged = make_folder(self.folder.parent) / f".dgprecompile-{uuid.uuid4().hex}"
        try:
            for name, data in {**files, own + CHECKSUM_FILE: _checksum_file(files)}.items():
                path = staged / name.removeprefix(own) if name.startswith(own) else Path(self.root, name)
                make_folder(path.parent)
                if name.startswith(own) or not path.exists():  # another unit may have brought this input
                    (write_file if name.startswith(own) else write_through)(path, data)
                    os.utime(path, ns=(stamp, stamp))
            staged.rename(self.folder)
        except OSError:
            if not any(self.folder.glob("*")):  # otherwise another import, or the server, got there first
                raise
            return False
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        return True

    def remove(self) -> None:
        """In one rename, since a JIT may not survive half of a unit."""
        with suppress(FileNotFoundError):
            shutil.rmtree(self.folder.rename(self.folder.with_name(f".dgprecompile-{uuid.uuid4().hex}")))


def _without_checksum(unit: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {name: data for name, data in files.items() if name != f"{unit}/{CHECKSUM_FILE}"}


def _checksum_file(files: Mapping[str, bytes]) -> bytes:
    sums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    return json.dumps({"format": FORMAT, "sha256": sums}, sort_keys=True, indent=1).encode() + b"\n"


def checksums_in(data: bytes) -> dict[str, str]:
    try:
        sums = dict(json.loads(data)["sha256"])
        if sums and all(map(INNER_PATH.fullmatch, sums)):
            return sums
    except (KeyError, TypeError, RecursionError):
        pass
    raise ValueError


def judge(unit: str, files: Mapping[str, bytes]) -> Health:
    try:
        sums = checksums_in(files.get(f"{unit}/{CHECKSUM_FILE}", b""))
    except ValueError:
        return Health("corrupt", f"{CHECKSUM_FILE} is damaged")
    for name, checksum in sums.items():
        if name not in files or hashlib.sha256(files[name]).hexdigest() != checksum:
            return Health("corrupt", f"{os.path.basename(name)} does not match its checksum")
    return Health("sound")
