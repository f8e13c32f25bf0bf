"""Writes the launch hook's lines to a server's log."""

import logging
import time
from collections.abc import Collection
from dataclasses import asdict

from dgprecompile.core import events
from dgprecompile.core.fingerprint import digest
from dgprecompile.core.plan import Plan
from dgprecompile.core.secrets import as_message
from dgprecompile.core.switches import is_debugging
from dgprecompile.launch import once
from dgprecompile.launch.loader import LoadResult
from dgprecompile.monitor import journal

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5
_PROGRESS = {
    "discover": "looking for missing DeepGEMM kernels: %d of %d Ms",
    "compile": "compiling DeepGEMM kernels: %d of %d",
}


class _Forward(logging.Handler):
    def __init__(self, engine: str) -> None:
        super().__init__()
        self._to = f"{engine}.dgprecompile"

    def emit(self, record: logging.LogRecord) -> None:
        if (theirs := logging.getLogger(self._to)).isEnabledFor(record.levelno):
            changes = {"name": self._to, "msg": f"dgprecompile: {as_message(record.getMessage())}", "args": None}
            theirs.handle(logging.makeLogRecord(vars(record) | changes))


def log_through(engine: str) -> None:
    """Send our log lines to a child of the engine's logger, since an engine may set up only its own."""
    ours = logging.getLogger("dgprecompile")
    ours.handlers = [*(handler for handler in ours.handlers if not isinstance(handler, _Forward)), _Forward(engine)]
    ours.propagate = False
    ours.setLevel(logging.DEBUG if is_debugging() else logging.INFO)


class BakeProgress:
    """Logs a bake's progress now and then."""

    def __init__(self) -> None:
        self._due: dict[str, float] = {}

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage in _PROGRESS and (now := time.monotonic()) >= self._due.get(stage, now):
            self._due[stage] = now + _SECONDS_BETWEEN_LINES
            log.info(_PROGRESS[stage], done, total)


def rank() -> int:
    import torch.distributed as dist

    return int(dist.get_rank()) if dist.is_available() and dist.is_initialized() else 0


def baked(entries: Collection[str], seconds: float) -> None:
    """Tell the monitor of kernels that the server had to wait for. They share the bake's time."""
    began = time.time() - seconds / len(entries)
    for entry in sorted(entries):
        journal.send("compiled", jit="deep_gemm", kernel=entry, key=entry, began=began, source="plugin")


def claim_line(plan: Plan) -> bool:
    return once.claim("loaded", digest(sorted(map(str, plan.requests))))


def loaded(plan: Plan, result: LoadResult, bake_seconds: float, leads: bool) -> None:
    """Report a load, with an event for each rank and a log line for each node.

    A rank that compiled always logs, since only it knows.
    """
    events.emit("load", rank=rank(), **asdict(result) | {"seconds": round(result.seconds, 3)})
    first = leads and claim_line(plan)
    log.log(
        logging.INFO if first or result.compiled else logging.DEBUG,
        "loaded %d DeepGEMM kernels from %s in %.2f s (%d compiled%s)",
        *(result.loaded, result.cache_dir, result.seconds, result.compiled),
        f" in {bake_seconds:.1f} s" if result.compiled else "",
    )
