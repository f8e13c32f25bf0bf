"""Holds the calls and kernels that a rehearsal of the engine found."""

from collections.abc import Mapping
from typing import NamedTuple

from dgprecompile.core.calls import GemmCall
from dgprecompile.core.kernels import KernelMap


class Rehearsal(NamedTuple):
    key: str  # of all that it went by
    server: str  # of as much of that as a live server's plugin can see
    calls: tuple[GemmCall, ...]  # each stretched as far as serving can go
    # The kernels of functions that cannot be replayed. A file in a cache should not say what nvcc runs, so their
    # sources are not kept.
    fixed: tuple[KernelMap, ...]
    failure: str | None = None  # it stopped part way, so the calls are only those that it saw
    withheld: tuple[str, ...] = ()  # flags that may change kernels, and that the engine was not given
    inputs: Mapping[str, str] = {}  # what the key is a digest of; not known for format 1
