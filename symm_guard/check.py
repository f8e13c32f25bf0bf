"""An operator's preflight. Each check runs on every rank, and every rank gets the same answer."""

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from symm_guard.errors import PeerError
from symm_guard.guard import suspend_pools
from symm_guard.meeting import run_once_per_node
from symm_guard.pool import SymmetricPool
from symm_guard.ranks import host_id

SIZES = [512 << power for power in range(13)]  # up to 2M elements
DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_CALLS_IN_A_GRAPH, _REPLAYS = 4, 3


class Outcome(NamedTuple):
    name: str
    passed: bool
    detail: str


class Timing(NamedTuple):
    elements: int
    symmetric_us: float
    plain_us: float

    @property
    def winner(self) -> str:
        return "symmetric" if self.symmetric_us < self.plain_us else "plain"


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
        with SymmetricPool() as pool:
            yield self._lone_allocation(pool)
            yield self._all_reduces(pool)
            self._time(pool)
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
                plain = torch.randint(0, top, (elements,), device="cuda", generator=generator).to(dtype)
                pooled = pool.empty(elements, dtype=dtype).copy_(plain)
                dist.all_reduce(plain)
                dist.all_reduce(pooled)
                if not torch.equal(plain, pooled) or (self.size > 1 and pool.find(pooled) is None):
                    wrong.append(f"{dtype} x {elements}")
        wrong = sorted({case for cases in self.gather(wrong) for case in cases})
        detail = f"wrong for {', '.join(wrong[:4])}" if wrong else f"{len(DTYPES) * len(SIZES)} types and sizes"
        return Outcome("all-reduces in the pool equal plain ones", not wrong, detail)

    def _time(self, pool: SymmetricPool) -> None:
        """Time all-reduces in and out of the pool.

        The slowest rank's time counts, so all ranks name the same winner.
        """
        pooled = pool.empty(SIZES[-1], dtype=torch.bfloat16).zero_()
        plain = torch.zeros_like(pooled)
        for elements in SIZES if self.size > 1 else ():
            times = [_replay_time(lambda view=whole[:elements]: dist.all_reduce(view)) for whole in (pooled, plain)]  # type: ignore[misc]
            self.timings.append(Timing(elements, *map(max, zip(*self.gather(times), strict=True))))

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


def _replay_time(call: Callable[[], object]) -> float:
    """Microseconds for one call, replayed in a CUDA graph to leave out Python's overhead."""
    call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(_CALLS_IN_A_GRAPH):
            call()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    for _ in range(_REPLAYS):
        graph.replay()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) * 1000 / (_CALLS_IN_A_GRAPH * _REPLAYS)
