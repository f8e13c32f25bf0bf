"""Holds a bake's options, and opens the store that they name."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from dgprecompile.core.progress import Progress
from dgprecompile.core.switches import store_is_read_only
from dgprecompile.host.slots import Slots

if TYPE_CHECKING:
    from dgprecompile.cache.artifacts import Artifact
    from dgprecompile.cache.store import Store
    from dgprecompile.monitor.turns import Turns


class Beside(NamedTuple):
    """What a bake needs in order to run beside the server that it is for."""

    turns: Turns
    memory: int  # the bytes that it may use
    built_by_server: Callable[[], list[Artifact]]  # all so far, in order, and sealed
    on_published: Callable[[Artifact], None]


@dataclass(frozen=True)
class Options:
    jobs: int | None = None
    batch: bool = True
    shard: tuple[int, int] = (1, 1)
    progress: Progress | None = None
    slots: Slots | None = None  # where the jobs are shared with the other JITs
    store: Store | None = None
    allow_partial: bool = False
    # A server is waiting. So what DeepGEMM compiled itself is trusted, and a store is used only for what is missing.
    for_server: bool = False
    beside: Beside | None = None

    def owns(self, source_digest: str) -> bool:
        """Whether a kernel is in this shard.

        It goes by the source, so all machines agree before they know every kernel.
        """
        return int(source_digest, 16) % self.shard[1] == self.shard[0] - 1


def store_named(url: str | os.PathLike[str] | None, read_only: bool, for_server: bool = False) -> Store | None:
    """The store at `url`, or with None that of DGPRECOMPILE_REMOTE. Most bakes have none, and skip its imports."""
    url = os.environ.get("DGPRECOMPILE_REMOTE", "") if url is None else os.fspath(url)
    if not url.strip():
        return None
    from dgprecompile.cache.remote import open_remote
    from dgprecompile.cache.store import Store

    return Store(open_remote(url.strip(), read_only, for_server))


@cache
def store_of_server(url: str | None, read_only: bool) -> Store | None:
    """The store for a server, one for all its bakes, so that it waits only once for a store that is down."""
    return store_named(url, read_only or store_is_read_only(), for_server=True)
