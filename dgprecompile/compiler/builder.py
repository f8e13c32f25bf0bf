"""Compiles kernels on every core as discovery finds them, and hands on each cubin as it is done."""

from __future__ import annotations

import heapq
import logging
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path

from dgprecompile.compiler.batch import Batch, BatchKey, batch_key, merged_template
from dgprecompile.compiler.single import compile_singly
from dgprecompile.compiler.steps import steps_of
from dgprecompile.compiler.units import MOST_IN_A_UNIT, deal, work
from dgprecompile.core import elf
from dgprecompile.core.errors import BakeError
from dgprecompile.core.kernels import Kernel
from dgprecompile.core.progress import Progress
from dgprecompile.host.native import build_library
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.host.slots import Slots

log = logging.getLogger(__name__)

_PRELOADED = [Path(__file__).with_name(name) for name in ("fork_server.c", "huge_pages.c")]

# The order of work. ptxas's time follows the size of the PTX and varies twentyfold, so a long one starts
# at once, and the short ones are kept to fill the gaps at the end.
_HEADERS, _LONG_PTXAS, _FRONT_END, _PTXAS = range(4)
_LONG_PTX_BYTES = 400 << 10

# Discovery finds nearly all kernels in one burst, so translation units are formed after a pause this long.
_BURST_SECONDS = 0.15


class Builder:
    """Compiles kernels in parallel. Leaving its `with` block waits for all, or stops the compilers after an error."""

    def __init__(
        self,
        children: ChildProcesses,
        nvcc: str,
        on_cubin: Callable[[Kernel, bytes], None],
        jobs: int,
        batch: bool = True,
        progress: Progress | None = None,
        slots: Slots | None = None,
        known_cubin: Callable[[Kernel, str], bytes | None] = lambda kernel, ptx: None,
    ) -> None:
        self._known_cubin = known_cubin
        self._turn = slots.held if slots else nullcontext
        self._children, self._nvcc, self._on_cubin = children, nvcc, on_cubin
        self._jobs, self._batching, self._progress = jobs, batch, progress
        self._changed = threading.Condition()
        self._queue: list[tuple[int, int, int, Callable[[], None]]] = []
        self._order = count()
        self._threads: list[threading.Thread] = []
        self._closing = False
        self._error: BaseException | None = None
        self._preload: Path | None = None
        self._preload_lock = threading.Lock()
        self._batches: dict[BatchKey, Batch | None] = {}  # None where nvcc's steps are not the usual ones
        self._waiting: dict[BatchKey, list[Kernel]] = {}  # for headers that are still being parsed
        self._mergeable: dict[tuple[Batch, bytes], list[Kernel]] = {}  # not yet in a translation unit
        self._added: set[str] = set()
        self._last_added = 0.0
        self.compiled: set[str] = set()
        self.batched: set[str] = set()  # those of them that shared a parse of the headers
        self.merged: set[str] = set()  # those that shared a translation unit too

    def expect(self, key: BatchKey) -> None:
        """Start parsing headers that kernels are likely to need."""
        with self._changed:
            if self._batching and key not in self._batches and key not in self._waiting:
                self._waiting[key] = []
                self._push(_HEADERS, 0, partial(self._headers, key))

    def add(self, kernel: Kernel) -> None:
        key = batch_key(kernel) if self._batching else None
        with self._changed:
            if kernel.entry in self._added:
                return
            self._added.add(kernel.entry)
            self._last_added = time.monotonic()
            if key is None:
                self._push(_FRONT_END, work(kernel), partial(self._singly, kernel))
            elif key in self._batches:
                self._schedule(key, kernel)
            else:
                self.expect(key)
                self._waiting[key].append(kernel)
            self._report()

    def _push(self, stage: int, size: int, task: Callable[[], None]) -> None:
        """Queue a task. Within a stage the largest goes first."""
        with self._changed:
            heapq.heappush(self._queue, (stage, -size, next(self._order), task))
            if len(self._threads) < self._jobs and not self._closing:
                thread = threading.Thread(target=self._work, daemon=True)
                thread.start()
                self._threads.append(thread)  # one that could not start cannot be joined
            self._changed.notify_all()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closing)
                if self._closing:
                    return
                task = heapq.heappop(self._queue)[-1]
            try:
                with self._turn():
                    task()
            except BaseException as error:
                self._stop(error)

    def _stop(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            self._closing = True
            self._changed.notify_all()
        self._children.kill()

    def _headers(self, key: BatchKey) -> None:
        folder = Path(tempfile.mkdtemp(prefix="batch-", dir=self._children.folder))
        (folder / "kernel.cu").write_bytes(key.includes)
        steps = steps_of(self._children, self._nvcc, key.arguments, folder)
        with self._preload_lock:
            library = self._children.folder / "compilers.so"
            self._preload = self._preload or build_library(self._children, library, _PRELOADED, ["-ldl"])
        batch = steps and Batch(self._children, steps, self._preload, folder)
        with self._changed:
            self._batches[key] = batch
            for kernel in self._waiting.pop(key):
                self._schedule(key, kernel)

    def _schedule(self, key: BatchKey, kernel: Kernel) -> None:
        batch, template = self._batches[key], merged_template(kernel)
        if batch is None:
            self._push(_FRONT_END, work(kernel), partial(self._singly, kernel))
        elif template is None:
            self._push_front_end(batch, [kernel])
        else:
            if (batch, template) not in self._mergeable:
                self._push(_HEADERS, 0, partial(self._deal, batch, template))
            self._mergeable.setdefault((batch, template), []).append(kernel)

    def _deal(self, batch: Batch, template: bytes) -> None:
        with self._changed:
            while len(self._mergeable[batch, template]) < self._jobs * MOST_IN_A_UNIT and not self._closing:
                quiet = time.monotonic() - self._last_added
                if quiet > _BURST_SECONDS:
                    break
                self._changed.wait(_BURST_SECONDS - quiet)
            for unit in deal(self._mergeable.pop((batch, template)), self._jobs):
                self._push_front_end(batch, unit)

    def _push_front_end(self, batch: Batch, unit: list[Kernel]) -> None:
        self._push(_FRONT_END, work(unit[0]), partial(self._front_end, batch, unit))

    def _front_end(self, batch: Batch, kernels: list[Kernel]) -> None:
        modules = batch.to_ptx(kernels)
        if modules is not None:
            if len(kernels) > 1:
                self.merged.update(kernel.entry for kernel in kernels)
            for kernel, module in zip(kernels, modules, strict=True):
                stage = _LONG_PTXAS if len(module) > _LONG_PTX_BYTES else _PTXAS
                self._push(stage, len(module), partial(self._ptxas, batch, kernel, module))
        elif len(kernels) == 1:
            self._singly(kernels[0])
        else:
            for half in (kernels[::2], kernels[1::2]):
                self._push_front_end(batch, half)

    def _ptxas(self, batch: Batch, kernel: Kernel, module: str) -> None:
        cubin = self._known_cubin(kernel, module) or batch.to_cubin(module)
        if cubin is None:
            self._singly(kernel)
        else:
            self.batched.add(kernel.entry)
            self._done(kernel, cubin)

    def _singly(self, kernel: Kernel) -> None:
        log.debug("compiling %s with DeepGEMM's own command", kernel.entry)
        self._done(kernel, compile_singly(self._children, self._nvcc, kernel))

    def _done(self, kernel: Kernel, cubin: bytes) -> None:
        try:
            elf.machine_code(cubin)
        except ValueError as problem:
            raise BakeError(
                f"what {self._nvcc} wrote for {kernel.entry} {problem}. Run `dgprecompile doctor`."
            ) from None
        self._on_cubin(kernel, cubin)
        with self._changed:
            self.compiled.add(kernel.entry)
            self._report()
            self._changed.notify_all()

    def _report(self) -> None:
        if self._progress:
            self._progress("compile", len(self.compiled), len(self._added))

    def __enter__(self) -> Builder:
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        try:
            with self._changed:
                self._changed.wait_for(lambda: error or self._error or len(self.compiled) == len(self._added))
        except BaseException as interruption:
            error = interruption
        if error is not None:
            self._stop(error)
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
        for batch in filter(None, self._batches.values()):
            batch.close()
        # The first error is the cause: stopping the children makes everything else fail too.
        if self._error is not None:
            raise self._error
