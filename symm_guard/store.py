"""The process group's store, with a time limit on every call. torch's own calls wait for ever on a frozen host."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

from symm_guard.errors import PeerError

# A call that is made near the deadline still gets this long.
_LEAST_SECONDS = 3


class Store:
    """Calls run in a thread that can be abandoned. One gives up after `patience` seconds, or at `deadline`."""

    def __init__(self, connect: Callable[[], Any], patience: float) -> None:
        self.patience, self.deadline = patience, math.inf
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._ended: str | None = None
        self._thread = threading.Thread(target=self._serve, name="symm_guard-store", daemon=True)
        self._thread.start()
        try:
            self._store = self._call(connect)
        except BaseException:
            self.close()
            raise

    def has(self, key: str) -> bool:
        return bool(self._call(lambda: self._store.check([key])))

    def get(self, key: str) -> str | None:
        value = self._call(lambda: self._store.get(key) if self._store.check([key]) else None)
        return None if value is None else str(value, "utf-8", "replace")

    def set(self, key: str, value: str = "") -> None:
        self._call(lambda: self._store.set(key, _printable(value)))

    def set_once(self, key: str, value: str) -> None:
        self._call(lambda: self._store.compare_set(key, "", _printable(value)))

    def add(self, key: str, amount: int) -> int:
        return int(self._call(lambda: self._store.add(key, amount)))

    def close(self) -> None:
        if self._end("the job is over."):
            self._thread.join(_LEAST_SECONDS)

    def _end(self, reason: str) -> bool:
        with self._lock:
            if self._ended:
                return False
            self._ended = reason
            self._calls.put(None)
            return True

    def _call(self, call: Callable[[], Any]) -> Any:
        answer: Future[Any] = Future()
        with self._lock:
            if self._ended:
                raise PeerError(self._ended)
            self._calls.put((call, answer))
        seconds = max(_LEAST_SECONDS, min(self.patience, self.deadline - time.monotonic(), threading.TIMEOUT_MAX))
        if not wait([answer], seconds).done:
            self._end(
                f"the process group's store has not answered for {seconds:.0f} s, so the rank that hosts it "
                "is frozen or cut off. Check that rank, usually rank 0."
            )
            raise PeerError(self._ended)
        try:
            return answer.result()
        except RuntimeError as error:
            reason = str(error).partition("\n")[0][:200]
            raise PeerError(
                f"the process group's store is gone, so the rank that hosts it has died ({reason})."
            ) from None

    def _serve(self) -> None:
        for call, answer in iter(self._calls.get, None):
            try:
                answer.set_result(call())
            except Exception as error:
                answer.set_exception(error)


def _printable(text: str) -> str:
    """A file's name in an error may hold bytes that are not UTF-8, which torch refuses."""
    return text.encode(errors="backslashreplace").decode()
