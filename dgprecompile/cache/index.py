"""A second index of the cache: from a key for what decides the machine code, to an entry that holds that code."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dgprecompile.cache.files import list_folder
from dgprecompile.cache.local import Cache
from dgprecompile.core.kernels import ENTRY_NAME

FORMAT = 2


class Pointer(NamedTuple):
    key: str
    entry: str
    cubin_sha256: str  # the entry may since have been damaged, or built again
    build: str = ""  # that of the entry, under which a store has it; format 1 has none

    @classmethod
    def to(cls, key: str, entry: str, cubin: bytes, build: str) -> "Pointer":
        return cls(key, entry, hashlib.sha256(cubin).hexdigest(), build)

    def fits(self, cubin: bytes) -> bool:
        return hashlib.sha256(cubin).hexdigest() == self.cubin_sha256

    def to_bytes(self) -> bytes:
        return json.dumps({"format": FORMAT, **self._asdict()}).encode() + b"\n"

    @classmethod
    def from_bytes(cls, key: str, data: bytes) -> "Pointer":
        """Parse a pointer. Raises ValueError if it is damaged, or is for another key."""
        with suppress(KeyError, TypeError, RecursionError):
            fields = json.loads(data)
            found = cls(fields["key"], fields["entry"], fields["cubin_sha256"], fields.get("build", ""))
            named = ENTRY_NAME.fullmatch(found.entry) and re.fullmatch("[0-9a-f]*", found.build)
            if fields["format"] in (1, FORMAT) and found.key == key and named:
                return found
        raise ValueError


def exists(cache: Cache) -> bool:
    return any(root.index_folder.is_dir() for root in (cache, *cache.others))


def cubin_for(cache: Cache, key: str) -> bytes | None:
    for root in (cache, *cache.others):
        with suppress(OSError, ValueError):
            pointer = Pointer.from_bytes(key, (root.index_folder / key).read_bytes())
            if pointer.fits(cubin := (cache.locate(pointer.entry).folder / "kernel.cubin").read_bytes()):
                return cubin
    return None


def dangling(cache: Cache) -> list[Path]:
    """The pointers to entries that are gone."""
    found = []
    for path in (cache.index_folder / name for name in list_folder(cache.index_folder)):
        with suppress(OSError, ValueError):
            pointer = Pointer.from_bytes(path.name, path.read_bytes())
            if not cache.locate(pointer.entry).folder.exists():
                found.append(path)
    return found
