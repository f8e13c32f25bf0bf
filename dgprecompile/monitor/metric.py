"""Adds the node's count of late compiles to the engine's own Prometheus metrics."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from dgprecompile.core.stubs import replace
from dgprecompile.jits import JITS
from dgprecompile.monitor.relay import counts_file

NAME = "dgprecompile_late_compiles"
_HELP = "Kernels that were compiled on this node after the server's start-up."


class _Collector:
    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily

        # Each series starts at zero, or Prometheus would not see its first increase.
        counts = {name: 0 for name, jit in JITS.items() if jit.compiles}
        with suppress(OSError):
            counts |= json.loads(Path(counts_file()).read_bytes())
        family = CounterMetricFamily(NAME, _HELP, labels=["jit"])
        for jit, count in counts.items():
            family.add_metric([jit], count)
        yield family


def add_to(registry: Any) -> None:
    """For an engine that serves one process's registry."""
    with suppress(ValueError):  # it is there already
        registry.register(_Collector())


def add_to_sums(multiprocess: Any) -> None:
    """For an engine that serves the sums of its processes' metrics."""
    target = f"{multiprocess.__name__}:MultiProcessCollector.collect"
    replace(target, lambda collect: lambda own: [*collect(own), *_Collector().collect()])
