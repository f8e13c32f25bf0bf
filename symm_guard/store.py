"""The process group's store, with a time limit on every call. torch's own calls wait for ever on a frozen host."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

from symm_guard.attempts import Attempt
from symm_guard.errors import PeerError

# A call that is made near the deadline still gets this long.
_LEAST_SECONDS = 3
_POLL_SECONDS = 0.02
_SECONDS_BETWEEN_LOOKS = 0.25


class Store:
    """A store whose calls give up after `patience` seconds, or at `deadline`, by abandoning their thread.

    The keys are the present attempt's. Until rank 0 has named that, writes are put off, and reads wait for at most
    `arrival` seconds.
    """

    def __init__(self, connect: Callable[[], tuple[Any, Attempt]], patience: float, arrival: float) -> None:
        self.patience, self.deadline = patience, math.inf
        self.host_died: Callable[[], bool] = lambda: False
        self._arrival, self._started = arrival, time.monotonic()
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._ended: str | None = None
        self._thread = threading.Thread(target=self._serve, name="symm_guard-store", daemon=True)
        self._thread.start()
        try:
            self._store, self._attempt = self._result(self._submit(connect))
        except BaseException:
            self.close()
            raise
        self._submit(self._await_name)

    def has(self, key: str) -> bool:
        return bool(self._call(lambda: self._store.check([self._key(key)])))

    def get(self, key: str) -> str | None:
        value = self._call(lambda: self._store.get(self._key(key)) if self._store.check([self._key(key)]) else None)
        return None if value is None else str(value, "utf-8", "replace")

    def set(self, key: str, value: str = "") -> None:
        self._write(lambda: self._store.set(self._key(key), _printable(value)))

    def set_once(self, key: str, value: str) -> None:
        self._write(lambda: self._store.compare_set(self._key(key), "", _printable(value)))

    def append(self, key: str, value: str) -> None:
        self._write(lambda: self._store.append(self._key(key), _printable(value)))

    def add(self, key: str, amount: int) -> int:
        return int(self._call(lambda: self._store.add(self._key(key), amount)))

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

    def _key(self, key: str) -> str:
        return f"{self._attempt.name}/{key}"

    def _await_name(self) -> None:
        """Wait for the attempt's name, even after `close`: a failure must still reach a rank 0 that comes late."""
        while self._attempt.name is None:
            time.sleep(_POLL_SECONDS)

    def _submit(self, call: Callable[[], Any]) -> Future[Any]:
        answer: Future[Any] = Future()
        with self._lock:
            if self._ended:
                raise PeerError(self._ended)
            self._calls.put((call, answer))
        return answer

    def _write(self, call: Callable[[], Any]) -> None:
        self._submit(call) if self._attempt.name is None else self._call(call)

    def _call(self, call: Callable[[], Any]) -> Any:
        answer = self._submit(call)
        while self._attempt.name is None:
            if self._ended or (now := time.monotonic()) > min(self.deadline, self._started + self._arrival):
                raise PeerError(
                    self._ended or f"rank 0 did not come within {now - self._started:.0f} s. Set every rank up alike."
                )
            time.sleep(_POLL_SECONDS)
        return self._result(answer)

    def _result(self, answer: Future[Any]) -> Any:
        seconds = max(_LEAST_SECONDS, min(self.patience, self.deadline - time.monotonic()))
        until = time.monotonic() + seconds
        while not wait([answer], _SECONDS_BETWEEN_LOOKS).done:
            if self.host_died():  # and a fork of it keeps the connection open
                self._end("the process group's store is gone, since rank 0 died.")
            elif time.monotonic() > until:
                self._end(
                    f"the process group's store has not answered for {seconds:.0f} s, so the rank that hosts it "
                    "is frozen or cut off. Check that rank, usually rank 0."
                )
            else:
                continue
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
    """Escape bytes that are not UTF-8, which a file's name in an error may hold, and which torch refuses."""
    return text.encode(errors="backslashreplace").decode()
