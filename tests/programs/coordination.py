"""Ranks that use symm_guard's coordination. Each function runs under `ranks`."""

import os
import signal
import time

import torch.distributed as dist

import symm_guard
from symm_guard import liveness, ranks


def as_under_torchrun(place):
    os.environ.update(LOCAL_RANK=str(place.local), LOCAL_WORLD_SIZE=str(place.each))


def on_hosts_of_their_own(place):
    ranks.host_id = liveness.host_id = lambda: f"node-{place.node}"


def fork_a_helper(seconds=60):
    """It only sleeps, and keeps all that it inherits but the test's own pipes."""
    if pid := os.fork():
        return pid
    os.closerange(1, 3)
    time.sleep(seconds)
    os._exit(0)


def find_the_first(place):
    """Three ways of knowing it, each followed by a job whose end every rank must see."""
    seen = []
    for way in ("hosts", "torchrun", "argument"):
        # A server's own LOCAL_RANK is a GPU's index, and this node does not use GPU 0.
        os.environ["LOCAL_RANK"] = str(4 + place.local)
        on_hosts_of_their_own(place)
        if way == "torchrun":
            as_under_torchrun(place)
        local_rank = (place.local + 1) % place.each if way == "argument" else None

        def work(way=way):
            time.sleep(0.2 * place.node)  # nodes finish at different times
            (place.folder / f"{way}-{place.node}").touch(exist_ok=False)

        first = symm_guard.is_first_rank_on_node(local_rank)
        worked = symm_guard.run_once_per_node(work, local_rank=local_rank)
        seen.append([first, worked, len(list(place.folder.glob(f"{way}-*")))])
    return seen


def leader_goes_wrong(place, how, which):
    dist.barrier()  # nobody dies before the group is whole
    on_hosts_of_their_own(place)

    def work():
        if place.rank == int(which):
            if how == "raises":
                raise OSError("no room")
            if how == "is slow":
                time.sleep(60)
            os.kill(os.getpid(), signal.SIGKILL if how == "is killed" else signal.SIGSTOP)

    symm_guard.NodeJob(work, timeout=2 if how == "is slow" else 50, silence=3).wait()


def host_leaves_a_fork(place, when):
    dist.barrier()
    on_hosts_of_their_own(place)

    def fork(now):
        if when == now and place.rank == 0:
            (place.folder / "helper").write_text(str(fork_a_helper()))

    def work():
        if place.rank == 0:
            fork("in the work")
            time.sleep(1)  # the others learn who hosts the store at a heartbeat
            os.kill(os.getpid(), signal.SIGKILL)

    fork("before the call")
    symm_guard.NodeJob(work, silence=20).wait()


def holder_leaves_a_fork(place):
    """With no group."""

    def work():
        (place.folder / "helper").write_text(str(fork_a_helper()))
        os.kill(os.getpid(), signal.SIGKILL)

    while place.rank and not (place.folder / "helper").exists():
        time.sleep(0.01)
    return symm_guard.run_once_per_node(int if place.rank else work, timeout=10)


def store_is_frozen(place, when):
    dist.barrier()
    if when == "before the call":
        os.kill(os.getpid(), signal.SIGSTOP) if place.rank == 0 else time.sleep(1)
    symm_guard.run_once_per_node(lambda: os.kill(os.getpid(), signal.SIGSTOP), timeout=2)


def one_does_not_come(place, how):
    symm_guard.run_once_per_node(lambda: None)
    dist.barrier()
    if place.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL) if how == "dead" else time.sleep(8)
    return symm_guard.run_once_per_node(lambda: None)


def no_local_rank_0(place):
    on_hosts_of_their_own(place)
    return symm_guard.run_once_per_node(lambda: None, local_rank=1 - place.local + 4 * place.node)


def wait_twice(place):
    good, bad = symm_guard.NodeJob(lambda: None), symm_guard.NodeJob(lambda: 1 / 0)
    seen = [good.wait(lambda: 1)]
    for _ in range(2):
        try:
            bad.wait()
        except Exception as error:
            seen.append(str(error))
        if place.rank == 0:
            return seen  # and takes the store with it
        time.sleep(0.5)
    return [*seen, good.wait(lambda: 2)]


def error_is_not_utf_8(place):
    def work():
        raise ValueError(os.fsdecode(b"bad \xff name"))

    symm_guard.run_once_per_node(work, timeout=10)


def follower_fails_afterwards(place):
    def then():
        if place.rank == place.size - 1:
            raise MemoryError("out of memory")

    symm_guard.NodeJob(lambda: None).wait(then)


def no_collective(place):
    """The leader works while the others are inside a collective of the server's."""
    job = symm_guard.NodeJob(lambda: time.sleep(0.3))
    dist.barrier()
    before = dist.distributed_c10d._get_default_group()._get_sequence_number_for_group()
    job.wait()
    return dist.distributed_c10d._get_default_group()._get_sequence_number_for_group() - before


def without_a_group(place):
    def work():
        if not (place.folder / "made").exists():
            time.sleep(0.3)
            with (place.folder / "made").open("a") as stream:
                stream.write("x")

    symm_guard.run_once_per_node(work)
    return (place.folder / "made").read_text()


def only_some_ranks(place, launcher):
    """Rank 0 hosts the store and joins no job. Two groups meet at once under one name, and one of them fails."""
    on_hosts_of_their_own(place)
    if launcher == "torchrun":
        as_under_torchrun(place)
        os.environ["TORCHELASTIC_RESTART_COUNT"] = "0"
    good, bad = dist.new_group([1, 2, 3]), dist.new_group([4, 5])
    seen = []
    for _ in range(2):
        try:
            if place.rank < 4:
                seen.append(symm_guard.run_once_per_node(int, group=good, timeout=20))
            else:
                symm_guard.NodeJob(lambda: 1 / 0, group=bad, timeout=20).wait()
        except Exception as error:
            seen.append(type(error).__name__)
    return [*seen, symm_guard.run_once_per_node(int, timeout=40)]
