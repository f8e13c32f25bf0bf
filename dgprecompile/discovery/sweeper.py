"""Inside a discovery worker: makes the calls, and sees which cache entries they reach."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from dgprecompile.core.warmup import Executor, Form, MSet, zeros


class Tracer(Protocol):
    def take(self) -> bytes:
        """The paths of the cubins that were reached since the last time, one a line."""


class DryTracer:
    """Reads from the dry device which cubin each launch used."""

    def __init__(self) -> None:
        self._device = ctypes.CDLL("libcuda.so.1")
        self._device.dry_take_launches.restype = self._device.dry_unknown_call.restype = ctypes.c_char_p
        self.take: Callable[[], bytes] = self._device.dry_take_launches

    def unknown_call(self) -> str:
        return str(self._device.dry_unknown_call().decode())


class FolderTracer:
    """Watches entries appear in an empty cache. This works on a real GPU, but shows each kernel only once."""

    def __init__(self, entries: Path) -> None:
        entries.mkdir(parents=True, exist_ok=True)
        self._entries = entries
        self._seen: set[str] = set()

    def take(self) -> bytes:
        new = set(os.listdir(self._entries)) - self._seen
        self._seen |= new
        return "".join(f"{self._entries / name}/kernel.cubin\n" for name in sorted(new)).encode()


class RejectedError(Exception):
    """DeepGEMM raised for an M."""

    def __init__(self, m: int, cause: Exception) -> None:
        super().__init__(str(cause))
        self.m = m


def _folders(trace: bytes) -> set[str]:
    return {os.path.dirname(line) for line in trace.decode().splitlines()}


def sweep(
    executor: Executor, ms: MSet, tracer: Tracer, found: Callable[[str], None], real_gpu: bool
) -> dict[str, dict[str, MSet]]:
    """Call every M; returns form -> entry -> Ms. `found` hears of each entry's folder as it is reached.

    The first layout is called for every M. Each other one is tried once per kernel of the first, and
    for every M only if that reaches something new.
    """
    forms: dict[str, dict[str, MSet]] = {}
    for alignment in executor.alignments():
        first, *others = (Form(layout, alignment) for layout in executor.kind.layouts(executor.shape))
        with executor.configured(alignment):
            wanted = ms.multiples_of(executor.step())
            if not wanted:
                continue
            span = max(executor.span(m, form) for m in (wanted.first, wanted.last) for form in (first, *others))
            # The pre-norm GEMM's buffers do not grow steadily with M.
            with zeros(2 * span + (64 << 20), mirrored=real_gpu) as buffer:
                launch = executor.launcher(buffer)
                traces = _trace(launch, wanted, first, tracer, found)
                forms[str(first)] = _by_entry(traces)
                probes = MSet.of(served[0] for served in traces.values())
                for form in others:
                    # Only the dry device shows a kernel twice, so on a real GPU a probe proves nothing.
                    tried = _trace(launch, wanted if real_gpu else probes, form, tracer, found)
                    if _by_entry(tried).keys() - forms[str(first)].keys():
                        whole = tried if real_gpu else _trace(launch, wanted, form, tracer, found)
                        forms[str(form)] = _by_entry(whole)
    return forms


def _trace(
    launch: Callable[[int, Form], None], ms: MSet, form: Form, tracer: Tracer, found: Callable[[str], None]
) -> dict[bytes, list[int]]:
    traces: dict[bytes, list[int]] = {}
    for m in ms:
        try:
            launch(m, form)
        except Exception as error:
            raise RejectedError(m, error) from error
        trace = tracer.take()
        if trace not in traces:
            traces[trace] = []
            for folder in _folders(trace):
                found(folder)
        traces[trace].append(m)
    return traces


def _by_entry(traces: dict[bytes, list[int]]) -> dict[str, MSet]:
    entries: dict[str, MSet] = {}
    for trace, ms in traces.items():
        for entry in map(os.path.basename, _folders(trace)):
            entries[entry] = entries.get(entry, MSet()) | MSet.of(ms)
    return entries
