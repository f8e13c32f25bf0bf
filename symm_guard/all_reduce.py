"""An all-reduce that uses the fastest candidate for each message size, and is tuned once."""

from __future__ import annotations

import atexit
import logging
import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from symm_guard import hardware, nccl, tables
from symm_guard.candidates import PLAIN, SYMMETRIC, Candidate, plain, run_in
from symm_guard.errors import CaptureError, PeerError, SymmGuardError
from symm_guard.msccl import Mscclpp
from symm_guard.peers import Peers
from symm_guard.pool import SymmetricPool
from symm_guard.tables import Row, Table

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

SIZES = tuple(512 << power for power in range(15))  # bytes, up to 8 MiB
MOST_BYTES = 1 << 30

# Those of NCCL's variables that choose its algorithm or its links.
_NCCL_VARIABLES = ("ALGO", "PROTO", "MAX_NCHANNELS", "MIN_NCHANNELS", "NVLS_ENABLE", "P2P_DISABLE", "IB_DISABLE")


class TunedAllReduce:
    """Sums tensors over `group`, on the current device. Every rank makes one, with the same arguments.

    It loads its table from `table_dir`, unless any rank lacks that or `retune` is set. Then it times the candidates on
    messages of `dtype`, at each of `sizes`, and stores the table. `candidates` are shell patterns for their names;
    plain NCCL is always one. If a rank dies, or hangs for `timeout` seconds, the others raise PeerError.

    Make and close it outside any memory pool, and use it from one stream at a time. With one rank it takes no tensor.
    """

    def __init__(
        self,
        group: torch.distributed.ProcessGroup | None = None,
        *,
        dtype: torch.dtype | None = None,
        sizes: Iterable[int] = SIZES,
        candidates: Iterable[str] = ("*",),
        symmetric: bool = True,
        table_dir: str | os.PathLike[str] | None = None,
        retune: bool = False,
        timeout: float = 600,
    ) -> None:
        import torch
        import torch.distributed as dist

        from symm_guard.tuner import DTYPES

        self.table: tuple[Row, ...] = ()
        self.loaded = False  # whether the table came from its file, and nothing was timed
        self.file: Path | None = None  # None if the table could not be stored
        self.notes: list[str] = []  # what was left out, and why
        self._group, self._dtypes, self._dtype = group, DTYPES, dtype or torch.bfloat16
        self._sizes, self._winners = sorted(set(sizes)), list[Candidate]()
        self._enabled, self._closed, self._held = True, False, ExitStack()
        self._pool: SymmetricPool | None = None
        if self._dtype not in DTYPES:
            raise SymmGuardError(f"dtype is {dtype}; expected one of {', '.join(map(str, DTYPES))}.")
        if not self._sizes or not all(type(s) is int and 0 < s <= MOST_BYTES and s % 16 == 0 for s in self._sizes):
            raise SymmGuardError(f"the sizes are {self._sizes}; expected bytes, in multiples of 16 up to 1 GiB.")
        if not dist.is_initialized() or dist.get_world_size(group) == 1:
            self.notes.append("There is one rank, so there is nothing to tune.")
            return
        on_gpu = "nccl" in dist.get_backend_config(group) and torch.cuda.is_available()
        if on_gpu and torch.cuda.is_current_stream_capturing():
            raise CaptureError("a CUDA graph is being captured, and would record the tuning. Do it before the capture.")
        self._device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        folder = tables.default_folder() if table_dir is None else Path(table_dir).expanduser().absolute()
        patterns = [candidates] if isinstance(candidates, str) else list(candidates)
        try:
            with Peers("tune", timeout, group) as peers:
                peers.supervise(partial(self._start, peers, patterns, symmetric, folder, retune))
        except BaseException:
            if self._pool is not None:  # a kernel may wait for ever, and closing the pool would wait for that
                atexit.unregister(self._pool.close)
            raise
        for note in self.notes if peers.rank == 0 else ():
            log.warning("%s", note)

    def _start(self, peers: Peers, patterns: list[str], symmetric: bool, folder: Path, retune: bool) -> None:
        from symm_guard.tuner import Tuner, use_device

        use_device(self._device)
        asked = peers.gather([str(self._dtype), self._sizes, patterns, symmetric, self._device.type])
        if other := next((rank for rank, theirs in enumerate(asked) if theirs != asked[0]), None):
            raise SymmGuardError(f"rank {other} asks for {asked[other]}, and rank 0 for {asked[0]}; expected the same.")
        key, candidates = self._key_and_candidates(peers, patterns, symmetric)
        tuner = Tuner(peers, self._device, self._sizes[-1], bool(key["shared_gpu"]))
        named = {each.name: each for each in candidates}
        table = None if retune else tables.load(folder, key)
        if peers.agree(table.checksum if table else None) and table and [r.size for r in table.rows] == self._sizes:
            # This connects the winners, which must not wait for a graph's capture, and shows that they still work.
            self.loaded = all(tuner.admit([named[row.winner]], row.size) for row in table.rows)
        self.file = folder / f"{tables.name_for(key)}.json"
        if table is None or not self.loaded:
            tuned = ((size, *tuner.tune(candidates, size, self._dtype)) for size in self._sizes)
            table = Table(key, tuple(Row(size, winner, times[winner], times[PLAIN]) for size, winner, times in tuned))
            if problem := peers.attempt(partial(tables.save, folder, table)):
                self.file = None
                self.notes.append(f"The table cannot be stored ({problem}), so the next start tunes again.")
        reasons: dict[str, list[str]] = {}
        for name, reason in tuner.dropped.items():
            reasons.setdefault(reason, []).append(name)
        for reason, (name, *more) in reasons.items():
            self.notes.append(f"Dropped {name}{f' and {len(more)} more' * bool(more)}: it {reason}.")
        self.table, self._winners = table.rows, [named[row.winner] for row in table.rows]

    def _key_and_candidates(
        self, peers: Peers, patterns: Sequence[str], symmetric: bool
    ) -> tuple[dict[str, Any], list[Candidate]]:
        key = hardware.survey(peers, self._device)
        if key["shared_gpu"]:
            self.notes.append("Ranks share a GPU, so the times are its time slices. The table is for this GPU alone.")
        first, *others = self._candidates(peers, key, symmetric)
        for pattern in patterns:
            if not any(fnmatchcase(each.name, pattern) for each in (first, *others)):
                self.notes.append(f"No candidate here is named {pattern!r}.")
        chosen = [first, *(each for each in others if any(fnmatchcase(each.name, one) for one in patterns))]
        settings = [f"{name}={value}" for name in _NCCL_VARIABLES if (value := os.environ.get(f"NCCL_{name}"))]
        return key | {
            "collective": "allreduce",
            "dtype": str(self._dtype).removeprefix("torch."),
            "symmetric_memory": any(each.name == SYMMETRIC for each in chosen),
            "candidates": [each.name for each in chosen],
            "sizes": self._sizes,
            "nccl_settings": sorted({setting for theirs in peers.gather(settings) for setting in theirs}),
        }, chosen

    def _candidates(self, peers: Peers, key: dict[str, Any], symmetric: bool) -> list[Candidate]:
        """All that every rank has, the simplest first. MSCCL++'s version goes into the key."""
        import torch

        found, most = [plain(self._group)], self._sizes[-1]
        if self._device.type == "cpu":
            self.notes.append(
                "The ranks are on the CPU, so the only candidate is gloo's plain all-reduce. "
                "The symmetric pool and MSCCL++ need GPUs."
            )
            return found
        if symmetric and (problem := peers.attempt(nccl.allocator)):
            self.notes.append(f"The symmetric pool is left out: {problem}")
        elif symmetric:
            self._pool = self._held.enter_context(SymmetricPool(self._group))
            self._buffer: Any = self._pool.empty(most, dtype=torch.uint8)
            run = found[0].run
            found.append(Candidate(SYMMETRIC, lambda tensor: run_in(self._buffer, run, tensor)))
        try:
            library = Mscclpp(peers, most, bool(key["shared_gpu"]))
        except PeerError:
            raise
        except SymmGuardError as error:
            names = "between plain NCCL and NCCL in the symmetric pool" if len(found) > 1 else "plain NCCL"
            self.notes.append(f"MSCCL++ cannot be used ({error}), so the choice is {names}.")
            return found
        self._held.callback(library.close)
        key["versions"]["mscclpp"] = library.version
        if not library.algorithms:
            self.notes.append(f"MSCCL++ has no all-reduce for {peers.size} ranks on {key['nodes']} nodes.")
        return [*found, *library.candidates()]

    def _winner(self, tensor: torch.Tensor, op: Any) -> Candidate | None:
        import torch.distributed as dist

        row = bisect_left(self._sizes, size := tensor.numel() * tensor.element_size())
        if not self._enabled or row >= len(self._winners) or (op is not None and op != dist.ReduceOp.SUM):
            return None
        fits = tensor.dtype in self._dtypes and tensor.device == self._device and not tensor.is_sparse
        return self._winners[row] if fits and tensor.is_contiguous() and size in self._winners[row].sizes else None

    def accepts(self, tensor: torch.Tensor, op: Any = None) -> bool:
        """Whether `all_reduce` would use the table's winner. It does not depend on where the tensor lies in memory."""
        return self._winner(tensor, op) is not None

    def all_reduce(self, tensor: torch.Tensor, op: Any = None) -> torch.Tensor:
        """Reduce a tensor in place, by default to its sum, and return it. What is not accepted goes to NCCL."""
        import torch.distributed as dist

        if self._closed:
            raise SymmGuardError("the all-reduce is closed. Make a new one.")
        if winner := self._winner(tensor, op):
            winner.run(tensor)
        elif dist.is_initialized():
            dist.all_reduce(tensor, dist.ReduceOp.SUM if op is None else op, self._group)
        return tensor

    @contextmanager
    def enabled(self, on: bool = True) -> Iterator[None]:
        """Switch the table on or off for a block, on every rank alike. While it is off, all goes to NCCL."""
        before, self._enabled = self._enabled, on
        try:
            yield
        finally:
            self._enabled = before

    def close(self) -> None:
        """Free the buffers and connections. Graphs that captured a call must not be replayed afterwards."""
        import torch

        if self._winners and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._closed, self._winners, self._buffer = True, [], None
        self._held.close()

    def __enter__(self) -> TunedAllReduce:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
