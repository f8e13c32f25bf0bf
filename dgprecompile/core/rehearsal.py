"""What a rehearsal of the engine found."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dgprecompile.core.calls import GemmCall
from dgprecompile.core.kernels import Kernel, KernelMap


@dataclass
class JitOutcome:
    """What became of the engine's requests to one of the other JITs."""

    units: dict[str, list[str]] = field(default_factory=dict)  # each folder in its cache, and the inputs beside it
    not_covered: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    skipped: str | None = None


class Built(NamedTuple):
    outcomes: Mapping[str, JitOutcome]
    since: float  # a file that is older was not written by this build
    failure: str | None  # of the rehearsal, which then asked for only a part


class OtherJits(NamedTuple):
    """A deployment's wish for the other JITs' caches."""

    key: str  # of all that decides their contents
    folders: Mapping[str, str]
    build: Callable[[Any], Built]  # takes a `rehearsing.Work`, and rehearses again unless the first rehearsal built


class Rehearsal(NamedTuple):
    key: str  # of all that it went by
    server: str  # of as much of that as a live server's plugin can see
    calls: tuple[GemmCall, ...]  # each stretched as far as serving can go
    fixed: tuple[KernelMap, ...]  # the kernels of functions that cannot be replayed
    # The sources of those that are named. They are not kept, since a file in a cache should not say what nvcc runs.
    sources: Callable[[Collection[str]], Mapping[str, Kernel]] = lambda entries: {}
    failure: str | None = None  # it stopped part way, so the calls are only those that it saw
    others: OtherJits | None = None
    withheld: tuple[str, ...] = ()  # flags that may change kernels, and that the engine was not given
