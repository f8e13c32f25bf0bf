"""The two files in which ninja notes what it built, from what, and when."""

import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path

_DEPS_HEADER = b"# ninjadeps\n\4\0\0\0"
_HAS_TIME = 1 << 31


def _records(deps: bytes) -> Iterator[tuple[bool, slice]]:
    """Each is either a path, or an output's time and inputs. A version that is not known has none."""
    start = len(_DEPS_HEADER) if deps.startswith(_DEPS_HEADER) else len(deps)
    while start + 4 <= len(deps):
        (word,) = struct.unpack_from("<I", deps, start)
        end = start + 4 + (word & ~_HAS_TIME)
        yield bool(word & _HAS_TIME), slice(start + 4, end)
        start = end


def paths(deps: bytes) -> list[Path]:
    """Every source, header and output that `.ninja_deps` names."""
    return [Path(os.fsdecode(deps[part][:-4].rstrip(b"\0"))) for has_time, part in _records(deps) if not has_time]


def restamped(name: str, data: bytes, stamp: int) -> bytes:
    """As if everything had been built at `stamp`. Otherwise a package installed after the bake looks like a change."""
    if name == ".ninja_log":
        return re.sub(rb"(?m)^(\d+\t\d+\t)\d+", rb"\g<1>%d" % stamp, data)
    changed = bytearray(data)
    for has_time, part in _records(data) if name == ".ninja_deps" else ():
        if has_time and part.start + 12 <= min(part.stop, len(data)):
            struct.pack_into("<Q", changed, part.start + 4, stamp)
    return bytes(changed)
