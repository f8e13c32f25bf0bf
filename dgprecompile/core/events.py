"""Appends a JSON line for each bake, load, miss, start and fall-back to the file that DGPRECOMPILE_EVENTS names."""

import json
import logging
import os
import time
from typing import Any

from dgprecompile.core.secrets import hide_in_values

log = logging.getLogger(__name__)

FORMAT = 1

_warned = False


def emit(event: str, **details: Any) -> None:
    """Append one event. Never raises, and never waits for the reader of a pipe."""
    global _warned
    if not (path := os.environ.get("DGPRECOMPILE_EVENTS")):
        return
    try:
        common = {"time": round(time.time(), 3), "host": os.uname().nodename, "pid": os.getpid()}
        line = json.dumps({"format": FORMAT, "event": event, **common, **hide_in_values(details)}, default=str) + "\n"
        file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
        try:
            os.write(file, line.encode())  # in one piece, since every rank appends to this file
        finally:
            os.close(file)
    except Exception as error:
        if not _warned:
            _warned = True
            log.warning("events are lost, since DGPRECOMPILE_EVENTS cannot be written to: %s", error)
