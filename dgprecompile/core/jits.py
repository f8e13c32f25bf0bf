"""DeepGEMM's two just-in-time compilers, which lay out and key their caches differently."""

from typing import NamedTuple


class Jit(NamedTuple):
    name: str
    markers: tuple[str, ...]  # empty files without which an entry does not count
    several_roots: bool  # it reads `A:B` as two caches, and writes to the first
    path_in_key: bool  # DeepGEMM's install path, which it also hands to a shell unquoted
    whole_version_in_key: bool  # all that `nvcc --version` prints, not just the release
    has_nvrtc: bool
    least_nvcc: tuple[int, int]


OLD_JIT = Jit("old", (), False, True, False, True, (12, 3))
NEW_JIT = Jit("new", (".committed",), True, False, True, False, (12, 9))


def jit_of(entry: str) -> Jit:
    """An entry is `kernel.NAME.HASH` under the old JIT, and `NAME.HASH` under the new."""
    return OLD_JIT if entry.count(".") == 2 else NEW_JIT
