"""What a rehearsal of the engine found."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from dgprecompile.core.calls import GemmCall
from dgprecompile.core.kernels import Kernel, KernelMap


class Rehearsal(NamedTuple):
    key: str  # of all that it went by
    server: str  # of as much of that as a live server's plugin can see
    calls: tuple[GemmCall, ...]  # each stretched as far as serving can go
    fixed: tuple[KernelMap, ...]  # the kernels of functions that cannot be replayed
    # The sources of those kernels. They are not kept, since a file in a cache should not say what nvcc is to run.
    sources: Callable[[], Mapping[str, Kernel]] = dict
    failure: str | None = None  # it stopped part way, so the calls are only those that it saw
