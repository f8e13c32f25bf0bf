"""Reports each distinct DeepGEMM call of the engine, with the cache entries that it launched."""

import ctypes
import os
from collections.abc import Callable
from typing import Any

from dgprecompile.core.imports import AfterImport
from dgprecompile.engines import DEEP_GEMM_MODULES
from dgprecompile.tracing.recorder import Recorder


class Watcher(Recorder):
    def __init__(self, report: Callable[..., None]) -> None:
        super().__init__("")
        self._report, self._launches = report, ctypes.CDLL("libcuda.so.1").dry_take_launches
        self._launches.restype = ctypes.c_char_p
        self._reported: set[tuple[str, bytes]] = set()
        self.saw_unreplayable = False
        AfterImport(DEEP_GEMM_MODULES, self.watch)

    def note(self, *call: Any) -> None:
        self._launched: bytes = self._launches()
        super().note(*call)

    def _entries(self) -> list[str]:
        return sorted({os.path.basename(os.path.dirname(path)) for path in self._launched.decode().splitlines()})

    def write(self, line: dict[str, Any]) -> None:
        self._report(call=line, entries=self._entries())

    def cannot_replay(self, function: str, reason: object) -> None:
        if self._launched and (function, self._launched) not in self._reported:
            self._reported.add((function, self._launched))
            self._report(function=function, entries=self._entries())
            self.saw_unreplayable = True
