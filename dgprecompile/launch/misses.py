"""Notices the kernels that are compiled after the plugin has loaded its own, and counts those after start-up.

No DeepGEMM call is wrapped. A thread looks for new entries in the cache, and takes them for this rank's only if a
child of this process has just used a compiler's worth of CPU time. Other servers may share the folder.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from dgprecompile.cache.local import Cache
from dgprecompile.core import events
from dgprecompile.launch import loader, once

log = logging.getLogger(__name__)

_METRIC = "dgprecompile_late_compiles"
_HELP = "DeepGEMM kernels that were compiled on this node after the server's start-up."
_SECONDS_BETWEEN_LOOKS = 2


class _Watcher:
    def __init__(self, cache: Cache) -> None:
        self._cache, self._lock = cache, threading.Lock()
        self._stamp, self._known = self._modified(), set(cache.entry_names())
        # The compiler ends just before its entry appears, and a look may fall between the two.
        self._cpu = deque([loader.children_cpu()], maxlen=2)
        threading.Thread(target=self._keep_looking, name="dgprecompile-misses", daemon=True).start()

    def _modified(self) -> int:
        with suppress(OSError):
            return os.stat(self._cache.entries_folder).st_mtime_ns
        return 0

    def _keep_looking(self) -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            try:
                self.look()
            except Exception as error:
                log.debug("cannot look for misses: %s", error)

    def look(self) -> None:
        with self._lock:
            stamp, new = self._modified(), set()
            if stamp != self._stamp or loader.children_cpu() != self._cpu[0]:
                self._stamp, new = stamp, set(self._cache.entry_names()) - self._known
                self._known |= new
            cpu = loader.children_cpu()
            if cpu - self._cpu[0] > loader.COMPILER_CPU_SECONDS:
                for entry in sorted(entry for entry in new if loader.is_deep_gemms_own(self._cache, entry)):
                    if _note(entry, "deep_gemm") and _warns:
                        log.warning("DeepGEMM compiled %s after start-up, since it was not in the cache", entry)
            self._cpu.append(cpu)


_watcher: _Watcher | None = None
_serving = _warns = False
_counter: Any = None


def watch(cache: Cache) -> None:
    global _watcher
    _watcher = _watcher or _Watcher(cache)


def start_counting(warns: bool) -> None:
    global _serving, _warns, _counter
    if _watcher is not None:
        _watcher.look()  # what start-up compiled is not late
    _serving, _warns = True, warns
    # An engine that names this folder serves the sum of the counters that its processes keep there.
    if _counter is None and os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
        from prometheus_client.values import MultiProcessValue

        # Not a Counter, which stays private if the client was imported before the folder was named.
        in_own_file: Any = MultiProcessValue(lambda: f"dgprecompile{os.getpid()}")
        _counter = in_own_file("counter", _METRIC, f"{_METRIC}_total", (), (), _HELP)


def note_baked(entries: Iterable[str]) -> None:
    """Count the kernels that were baked after start-up, which hold up a request as DeepGEMM's own compiles do."""
    for entry in sorted(entries) if _serving else ():
        _note(entry, "plugin")


def _note(entry: str, source: str) -> bool:
    """Count a miss once for the node, however many ranks compile the kernel. Returns whether it was new."""
    if not once.claim("late" if _serving else "missed", entry):
        return False
    events.emit("miss", kernel=entry, source=source, after_start=_serving)
    if _counter is not None:
        _counter.inc(1)
    return True


class _Collector:
    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily

        yield CounterMetricFamily(_METRIC, _HELP, value=once.count("late"))


def expose(registry: Any) -> None:
    with suppress(ValueError):  # it is there already
        registry.register(_Collector())
