"""Tells whether SGLang's modules have read a variable that resolving its flags then changed.

A real rank is a new process, so it sees those variables from its first import on. A rehearsal resolves the flags and
runs the rank in one process, which comes to the same unless some module has read such a variable too early.
"""

import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Collection
from itertools import takewhile
from typing import Any
from unittest.mock import patch

# Native libraries read other variables, and do so unseen.
_READ_BY_PYTHON = "SGLANG_"
# FlashInfer sets this as it is imported. Triton reads it as it compiles a kernel, which no import does.
_READ_LATE = "TRITON_PTXAS_BLACKWELL_PATH"
# The code that resolves the flags, which a real rank is handed the result of, and the code that it reads through.
_RESOLVING = ("sglang.srt.server_args", "sglang.srt.arg_groups", "sglang.srt.environ", "os", "collections.abc")


class EarlyReads:
    """Notes each value of SGLang's variables that is read from now on, except by the code that resolves the flags."""

    def __init__(self) -> None:
        self._seen: dict[str, set[str | None]] = defaultdict(set)
        read: Any = type(os.environ).__getitem__

        def noting(environment: Any, name: str) -> Any:
            value = None
            try:
                return (value := read(environment, name))
            finally:
                if isinstance(name, str) and name.startswith(_READ_BY_PYTHON) and not _is_resolving():
                    self._seen[name].add(value)

        self._patch = patch.object(type(os.environ), "__getitem__", noting)
        self._patch.start()

    def stop(self) -> None:
        self._patch.stop()

    def stale(self, changed: Collection[str]) -> list[str]:
        """Those of these variables of which some module may have kept an earlier value."""
        unseen = [name for name in changed if not name.startswith(_READ_BY_PYTHON) and name != _READ_LATE]
        return [name for name in changed if self._seen[name] - {os.environ.get(name)}] + unseen


def _is_resolving() -> bool:
    """Whether the read that is being noted comes from resolving the flags alone, and not from an import."""
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
    for frame in takewhile(lambda frame: frame.f_globals.get("__package__") != __package__, callers):
        module = f"{frame.f_globals.get('__name__')}."
        if frame.f_code.co_name == "<module>" or not module.startswith(tuple(f"{own}." for own in _RESOLVING)):
            return False
    return True
