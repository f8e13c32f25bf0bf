"""An operator's preflight. Each check runs on every rank, and every rank gets the same answer."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from symm_guard import hardware
from symm_guard.candidates import PLAIN, SYMMETRIC, Candidate, plain
from symm_guard.errors import PeerError
from symm_guard.guard import suspend_pools
from symm_guard.meeting import run_once_per_node
from symm_guard.peers import Peers
from symm_guard.pool import SymmetricPool
from symm_guard.ranks import host_id
from symm_guard.tuner import DTYPES, Tuner, use_device

SIZES = [512 << power for power in range(13)]  # up to 2M elements


class Outcome(NamedTuple):
    name: str
    passed: bool
    detail: str


class Timing(NamedTuple):
    elements: int
    symmetric_us: float
    plain_us: float
    winner: str


class Preflight:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.cpu_group: Any = dist.new_group(backend="gloo")
        self.timings: list[Timing] = []

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self.cpu_group)
        return values

    def coordination(self) -> Iterator[Outcome]:
        worked = run_once_per_node(lambda: None, name="check", timeout=self.timeout)
        reports = self.gather((os.environ.get("GROUP_RANK") or host_id(), worked))
        leaders, nodes = [node for node, led in reports if led], {node for node, _ in reports}
        detail = f"{len(leaders)} of {self.size} ranks worked, on {len(nodes)} node{'s' * (len(nodes) > 1)}"
        yield Outcome("one rank on each node works", sorted(leaders) == sorted(nodes), detail)

        def fail() -> None:
            raise ArithmeticError("a planted failure")

        try:
            run_once_per_node(fail, name="check", timeout=self.timeout)
            told = False
        except (ArithmeticError, PeerError) as error:
            told = "a planted failure" in str(error)
        count = sum(self.gather(told))
        yield Outcome("a leader's failure reaches every rank", count == self.size, f"{count} of {self.size} were told")

    def memory(self) -> Iterator[Outcome]:
        pool = SymmetricPool()
        yield self._lone_allocation(pool)
        yield self._all_reduces(pool)
        self._time(pool)
        pool.close()  # not after an error, when a kernel may be waiting for ever
        yield self._ipc()

    def _lone_allocation(self, pool: SymmetricPool) -> Outcome:
        def allocate() -> None:
            with suspend_pools():
                for size in (1 << 10, 1 << 26):  # one that would fit a cached window, and one that would not
                    torch.ones(size, dtype=torch.uint8, device="cuda")

        held = pool.empty(1024)
        before = pool.layout()
        with pool.use():
            run_once_per_node(allocate, name="check", timeout=self.timeout)
        layouts = self.gather((before, pool.layout()))
        del held
        same = all(layout == (before, before) for layout in layouts)
        return Outcome(
            "pools match after a leader-only allocation", same, f"{pool.usage().reserved_bytes >> 20} MiB on this rank"
        )

    def _all_reduces(self, pool: SymmetricPool) -> Outcome:
        wrong = []
        generator = torch.Generator("cuda").manual_seed(self.rank)
        for dtype in DTYPES:
            for elements in SIZES:
                # Sums of small whole numbers are exact in any order and any of these types.
                top = max(2, 256 // self.size)
                ordinary = torch.randint(0, top, (elements,), device="cuda", generator=generator).to(dtype)
                pooled = pool.empty(elements, dtype=dtype).copy_(ordinary)
                dist.all_reduce(ordinary)
                dist.all_reduce(pooled)
                if not torch.equal(ordinary, pooled) or (self.size > 1 and pool.find(pooled) is None):
                    wrong.append(f"{dtype} x {elements}")
        wrong = sorted({case for cases in self.gather(wrong) for case in cases})
        detail = f"wrong for {', '.join(wrong[:4])}" if wrong else f"{len(DTYPES) * len(SIZES)} types and sizes"
        return Outcome("all-reduces in the pool equal plain ones", not wrong, detail)

    def _time(self, pool: SymmetricPool) -> None:
        """Time all-reduces of a tensor that lies in the pool, and of one that does not."""
        device, most = torch.device("cuda", torch.cuda.current_device()), 2 * SIZES[-1]
        ordinary = plain(None)
        both = [ordinary, Candidate(SYMMETRIC, ordinary.run, memory=pool.empty(most, dtype=torch.uint8))]

        def tune(peers: Peers) -> None:
            use_device(device)
            tuner = Tuner(peers, device, most, bool(hardware.survey(peers, device)["shared_gpu"]))
            for elements in SIZES:
                winner, times = tuner.tune(both, 2 * elements, torch.bfloat16)
                if SYMMETRIC in times:  # or else its sum is wrong, which another check reports
                    self.timings.append(Timing(elements, times[SYMMETRIC], times[PLAIN], winner))

        if self.size > 1:
            with Peers("check timings", self.timeout) as peers:
                peers.supervise(lambda: tune(peers))

    def _ipc(self) -> Outcome:
        """Check CUDA IPC: each rank writes into the buffer of the next rank on its host."""
        from torch.multiprocessing.reductions import reduce_tensor

        hosts = self.gather(host_id())
        ring = [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]
        following, preceding = (ring[(ring.index(self.rank) + step) % len(ring)] for step in (1, -1))
        own = torch.full((1024,), -1, device="cuda")
        torch.cuda.synchronize()
        handles, problem = self.gather(reduce_tensor(own) if len(ring) > 1 else None), None
        try:
            if len(ring) > 1:
                rebuild, arguments = handles[following]
                rebuild(*arguments).fill_(self.rank)
                torch.cuda.synchronize()
        except RuntimeError as error:
            problem = str(error).partition("\n")[0]
        self.gather(None)
        if len(ring) > 1 and not problem and not bool((own == preceding).all()):
            problem = f"rank {self.rank} does not see what rank {preceding} wrote"
        problems = [found for found in self.gather(problem) if found]
        detail = (
            problems[0] if problems else f"{len(ring)} ranks on this host" if len(ring) > 1 else "no peer on this host"
        )
        return Outcome("a buffer shared by CUDA IPC", not problems, detail)
