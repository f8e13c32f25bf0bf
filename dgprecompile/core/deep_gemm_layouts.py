"""DeepGEMM's two just-in-time compilers, which lay out and key their caches differently."""

from typing import NamedTuple


class Layout(NamedTuple):
    name: str
    markers: tuple[str, ...]  # empty files without which an entry does not count
    several_roots: bool  # it reads `A:B` as two caches, and writes to the first
    path_in_key: bool  # DeepGEMM's install path, which it also hands to a shell unquoted
    whole_version_in_key: bool  # all that `nvcc --version` prints, not just the release
    has_nvrtc: bool
    least_nvcc: tuple[int, int]


OLD_JIT = Layout("old", (), False, True, False, True, (12, 3))
NEW_JIT = Layout("new", (".committed",), True, False, True, False, (12, 9))


def layout_of(entry: str) -> Layout:
    """The JIT that named an entry: the old one writes `kernel.NAME.HASH`, and the new one `NAME.HASH`."""
    return OLD_JIT if entry.count(".") == 2 else NEW_JIT
