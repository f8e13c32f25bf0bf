"""Checks and times candidates on all ranks together."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch

from symm_guard.candidates import Candidate, granule
from symm_guard.errors import SymmGuardError
from symm_guard.peers import Peers, describe
from symm_guard.search import search

log = logging.getLogger(__name__)

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
CALLS_IN_A_GRAPH = 10

_MARGIN = 64  # elements after a message, which a candidate must leave alone


class Tuner:
    """Chooses among candidates, for messages of up to `most` bytes. Every rank makes the same calls.

    It holds no time-out of its own, so use it under `Peers.supervise`.
    """

    def __init__(self, peers: Peers, device: torch.device, most: int, shared_gpu: bool) -> None:
        self.dropped: dict[str, str] = {}  # each candidate that failed at some size, and why
        self._peers, self._on_gpu = peers, device.type == "cuda"
        # A graph of several calls hides the cost of a launch. That is nothing beside a time slice, or a call to gloo.
        self._calls = CALLS_IN_A_GRAPH if self._on_gpu and not shared_gpu else 1
        self._capture_stream = torch.cuda.Stream() if self._on_gpu else None
        self._memory = torch.empty(most + 4 * _MARGIN, dtype=torch.uint8, device=device)
        self._connections: dict[Callable[[], object], str | None] = {}
        self._checks = 0
        # Whole numbers whose sum is at most 256 add up exactly, in any order and any of the types.
        index = torch.arange(most // 2 + 2 * _MARGIN, dtype=torch.int32, device=device)
        top = max(2, 256 // peers.size)

        def values(rank: int) -> torch.Tensor:
            return ((index // (rank + 1) + index // 251 + rank) % top).to(torch.int16)

        self._own, self._sum = values(peers.rank), values(0)
        for rank in range(1, peers.size):
            self._sum += values(rank)

    def message(self, size: int) -> int:
        """The bytes with which a size is tuned: a little less, if the ranks cannot share it evenly."""
        return size - size % granule(self._peers.size) or size

    def tune(self, candidates: Sequence[Candidate], size: int, dtype: torch.dtype) -> tuple[str, dict[str, float]]:
        """The winner, and the microseconds of each that was timed. The simplest comes first, and is the baseline."""
        sound = self.admit(candidates, size)
        if sound[:1] != [candidates[0]]:
            name = candidates[0].name
            raise SymmGuardError(f"the {name} all-reduce {self.dropped[name]}. Check the GPUs and their links.")
        tensors = [self._room(each)[: self.message(size)].view(dtype).zero_() for each in sound]
        replays = [self._recorded(each, [tensor] * self._calls) for each, tensor in zip(sound, tensors, strict=True)]
        winner, times = search(len(sound), lambda order: self._time([replays[each] for each in order]))
        return sound[winner].name, {each.name: taken for each, taken in zip(sound, times, strict=True)}

    def admit(self, candidates: Sequence[Candidate], size: int) -> list[Candidate]:
        """The candidates that every rank takes at this size, and that give every rank the right sum in every type."""
        size = self.message(size)
        left = [each for each in candidates if size in each.sizes]
        left = self._without(left, [self._connect(each) for each in left])
        for test in (self._refusal, self._fault) if self._on_gpu else (self._fault,):
            verdicts = zip(*self._peers.gather([test(each, size) for each in left]), strict=True)
            left = self._without(left, [next(filter(None, each), None) for each in verdicts])
        return left

    def _without(self, candidates: Sequence[Candidate], problems: Sequence[str | None]) -> list[Candidate]:
        for candidate, problem in zip(candidates, problems, strict=True):
            if problem:
                log.debug("%s %s", candidate.name, problem)
                self.dropped.setdefault(candidate.name, problem)
        return [candidate for candidate, problem in zip(candidates, problems, strict=True) if not problem]

    def _connect(self, candidate: Candidate) -> str | None:
        if (connect := candidate.connect) and connect not in self._connections:
            self._peers.gather(None)  # MSCCL++ holds Python's lock while it waits, so nothing could time it out
            problem = self._peers.attempt(connect)
            self._connections[connect] = problem and f"could not start ({problem})"
        return self._connections[connect] if connect else None

    def _room(self, candidate: Candidate) -> torch.Tensor:
        return self._memory if candidate.memory is None else candidate.memory

    def _refusal(self, candidate: Candidate, size: int) -> str | None:
        """Ask under graph capture, where nothing runs: a kernel would wait for ever for a rank that had refused."""
        tensors = [self._room(candidate)[:size].view(dtype) for dtype in DTYPES]
        try:
            if candidate.connect:
                self._recorded(candidate, tensors, first=tensors[0].zero_)  # torch warns of an empty graph
        except Exception as error:
            return f"was refused by rank {self._peers.rank} ({describe(error)})"
        return None

    def _fault(self, candidate: Candidate, size: int) -> str | None:
        fault, rank = None, self._peers.rank
        for dtype in DTYPES:  # all of them, even after a fault, since the other ranks go on
            self._checks += 1
            start, count = self._checks % _MARGIN, size // dtype.itemsize  # what the last check left is no answer
            whole = self._room(candidate)[: size + _MARGIN * dtype.itemsize].view(dtype)
            expected = whole.copy_(self._own[start : start + len(whole)]).clone()
            expected[:count] = self._sum[start : start + count]
            try:
                candidate.run(whole[:count])
            except SymmGuardError as error:
                fault = fault or f"was refused by rank {rank} ({error})"
            if not torch.equal(whole, expected):
                fault = fault or f"gave rank {rank} a wrong sum of {size} bytes of {dtype}"
        return fault

    def _recorded(
        self, candidate: Candidate, tensors: Sequence[torch.Tensor], first: Callable[[], object] = lambda: None
    ) -> Callable[[], object]:
        """A function that sums each tensor: on a GPU, the replay of a graph."""
        if not self._on_gpu:
            return lambda: [candidate.run(tensor) for tensor in tensors]
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which would empty the allocator's cache for each of a thousand graphs.
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                first()
                for tensor in tensors:
                    candidate.run(tensor)
            finally:
                graph.capture_end()
        return graph.replay

    def _time(self, replays: Sequence[Callable[[], object]]) -> list[float]:
        """Each replay's microseconds for one call, on the slowest rank."""
        marks: list[Any] = []
        mark = _event_now if self._on_gpu else time.perf_counter
        for replay in (replays[0], *replays):  # the first only waits until all ranks are there
            replay()
            marks.append(mark())
        if self._on_gpu:
            marks[-1].synchronize()
        seconds = [start.elapsed_time(end) / 1e3 if self._on_gpu else end - start for start, end in pairwise(marks)]
        slowest = map(max, zip(*self._peers.gather(seconds), strict=True))
        return [max(round(taken * 1e6 / self._calls, 3), 0.001) for taken in slowest]


def _event_now() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def use_device(device: torch.device) -> None:
    """Make a device this thread's own, with a current context, which calls to the driver need."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.synchronize()
