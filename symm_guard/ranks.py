"""Which rank is the first on its node. It is never "the one on GPU 0": a node may not use that GPU."""

import math
import os
import socket
import time
from collections import Counter
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from symm_guard.attempts import Attempt, attempt_of_group
from symm_guard.errors import PeerError, SymmGuardError
from symm_guard.store import Store

_CONNECT_TIME = timedelta(seconds=20)

_uses: Counter[str] = Counter()
_uses_in: WeakKeyDictionary[Any, Counter[str]] = WeakKeyDictionary()  # of each group but the default one


class World(NamedTuple):
    rank: int
    size: int
    store: Store  # its keys are this use's alone


def join(name: str, timeout: float, arrival: float = math.inf, group: Any = None) -> World | None:
    """Keys for the next use of `name`, which every rank of `group` must reach equally often. None without peers."""
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized()):
        return None
    if not isinstance(group, dist.ProcessGroup | None):  # `new_group` gives a number to the ranks that it leaves out
        raise SymmGuardError(
            f"group is {group!r:.40}; expected a ProcessGroup that holds this rank. Only its ranks make this call."
        )
    group = dist.group.WORLD if group is None else group
    if dist.get_world_size(group) == 1:
        return None
    from torch._C._distributed_c10d import PrefixStore

    uses = _uses if group is dist.group.WORLD else _uses_in.setdefault(group, Counter())
    uses[name] += 1
    use = f"{name}/{uses[name]}"
    theirs: Any = dist.distributed_c10d._get_process_group_store(group)  # each group's keys have a prefix of their own

    def connect(prefix: str) -> Any:
        """Open our own connection to the store: the server's may sit in a blocking call for as long as NCCL starts."""
        patience = theirs.timeout
        theirs.check([prefix])  # fails at once if its host is dead, where connecting would retry
        theirs.set_timeout(_CONNECT_TIME)
        try:
            return PrefixStore(prefix, theirs.clone())
        finally:
            theirs.set_timeout(patience)

    def open_keys() -> tuple[Any, Attempt]:
        return connect(f"symm_guard/{use}"), attempt_of_group(group, lambda: connect("symm_guard/attempts"))

    return World(dist.get_rank(group), dist.get_world_size(group), Store(open_keys, timeout, arrival))


def host_id() -> str:
    with suppress(OSError):
        return f"{socket.gethostname()}/{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
    return socket.gethostname()


def machine_id() -> str:
    """An id that is the same in all of a node's containers, whatever their host names."""
    return host_id().rpartition("/")[2]


def first_by_torchrun() -> bool | None:
    """Whether torchrun made this the node's first rank; None without torchrun.

    Servers also set LOCAL_RANK, to a GPU's index, so it counts only beside LOCAL_WORLD_SIZE.
    """
    if "LOCAL_RANK" not in os.environ or "LOCAL_WORLD_SIZE" not in os.environ:
        return None
    if not os.environ["LOCAL_RANK"].isdecimal():
        raise SymmGuardError(f"LOCAL_RANK is {os.environ['LOCAL_RANK']!r}; expected a whole number, as torchrun sets.")
    return int(os.environ["LOCAL_RANK"]) == 0


def announce_host(world: World) -> None:
    world.store.set(f"host/{world.rank}", host_id())


def first_by_host(world: World, timeout: float) -> bool:
    """Whether no lower rank is on this host. Every rank must have called `announce_host`, or be about to."""
    ours, deadline = host_id(), time.monotonic() + timeout
    for rank in reversed(range(world.rank)):
        while (theirs := world.store.get(f"host/{rank}")) is None:
            if failure := world.store.get("failed"):
                raise PeerError(failure)
            if time.monotonic() > deadline:
                raise PeerError(f"rank {rank} did not come within {timeout:g} s. Every rank must make this call.")
            time.sleep(0.005)
        if theirs == ours:
            return False
    return True


def is_first_rank_on_node(local_rank: int | None = None, timeout: float = 600) -> bool:
    """Whether this is the node's first rank: by `local_rank`, else torchrun's variables, else the group's hosts.

    In the last case every rank must make the call; it uses the store, and no collective. A process with
    no peers is the first.
    """
    if local_rank is not None:
        return local_rank == 0
    if (first := first_by_torchrun()) is not None:
        return first
    world = join("first", timeout)
    if world is None:
        return True
    with closing(world.store):
        world.store.deadline = time.monotonic() + timeout
        announce_host(world)
        return first_by_host(world, timeout)
