"""The file through which a server's processes on one node report, with a JSON object on each line.

It is a plain file, so a writer never waits. Any user may append to it, since a server may change its user, and only
those who have the server's variables know its name.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

VARIABLE = "DGPRECOMPILE_MONITOR"
SIDECAR = "DGPRECOMPILE_SIDECAR"  # tells apart the servers that one script has started

Message = dict[str, Any]


def path() -> str:
    """Empty if no monitor runs."""
    return os.environ.get(VARIABLE, "")


def send(kind: str, **details: Any) -> None:
    """Append a message. Never raises."""
    common = {"kind": kind, "time": time.time(), "pid": os.getpid(), "sidecar": os.environ.get(SIDECAR, "")}
    with suppress(OSError):
        file = os.open(path(), os.O_WRONLY | os.O_APPEND)
        try:
            os.write(file, f"{json.dumps(common | details, default=str)}\n".encode())
        finally:
            os.close(file)


@contextmanager
def timed(part: str) -> Iterator[None]:
    """Count the time inside towards one row of the start's table."""
    began = time.time()
    try:
        yield
    finally:
        send("timed", part=part, began=began)


class Reader:
    def __init__(self) -> None:
        self._offset = 0

    def new(self) -> list[Message]:
        """The messages since the last call."""
        messages = []
        with suppress(OSError), open(path(), "rb") as stream:
            stream.seek(self._offset)
            for line in stream.read().split(b"\n")[:-1]:
                self._offset += len(line) + 1
                with suppress(ValueError):  # a full disk cuts a line off
                    messages.append(json.loads(line))
        return messages
