"""Lets the ranks of a group work in step, and exchange small values through the store."""

from __future__ import annotations

import json
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from symm_guard.errors import PeerError, SymmGuardError
from symm_guard.rendezvous import Rendezvous

T = TypeVar("T")

_SILENCE_SECONDS = 120
_POLL_SECONDS = 0.1
_SECONDS_TO_LEARN_WHY = 1


def describe(error: BaseException) -> str:
    """An error in one line."""
    line = str(error).strip().partition("\n")[0][:300]
    return line if isinstance(error, SymmGuardError) else f"{type(error).__name__}: {line}"


class Peers(Rendezvous):
    """A context manager for a group of two or more ranks, which all make the same calls in the same order.

    Each call raises PeerError if another rank fails or dies, or if `timeout` seconds pass with no exchange.
    """

    def __init__(self, name: str, timeout: float, group: Any = None, arrival: float = math.inf) -> None:
        super().__init__(name, timeout, _SILENCE_SECONDS, arrival, group)
        assert self._world is not None
        self.rank, self.size, self._store = self._world
        self._exchanges = 0

    def __enter__(self) -> Peers:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            self._announce(str(error) if isinstance(error, PeerError) else error)
        self._leave()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, by way of JSON."""
        self._exchanges += 1
        stage = f"exchange {self._exchanges}"
        self._start_clock()
        self._store.append(f"values/{stage}", json.dumps([self.rank, value]) + "\n")
        self._arrive(stage)
        self._await(stage)
        self._start_clock()
        values = dict(map(json.loads, (self._store.get(f"values/{stage}") or "").splitlines()))
        return [values[rank] for rank in range(self.size)]

    def attempt(self, step: Callable[[], object]) -> str | None:
        """Run a step that may fail. Every rank learns the first rank's error, if there is any."""
        try:
            step()
            problem = None
        except Exception as error:
            problem = describe(error)
        problems = self.gather(problem)
        failed = [(rank, found) for rank, found in enumerate(problems) if found]
        return None if not failed else failed[0][1] if all(problems) else "rank {}: {}".format(*failed[0])

    def agree(self, value: str | None) -> bool:
        """Whether all ranks have the same value, and it is not None.

        One rank may give up just as the last one comes. The first verdict counts, so even then they answer alike.
        """
        try:
            same = set(self.gather(value)) == {value} and value is not None
        except PeerError as error:
            self._announce(str(error))
            same = False
        self._store.set_once("verdict", json.dumps(same))
        return self._store.get("verdict") == "true"

    def supervise(self, work: Callable[[], T]) -> T:
        """Run `work` in a thread that can be abandoned, since a collective that a rank has missed never returns."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        self._start_clock()
        threading.Thread(target=run, name="symm_guard-work", daemon=True).start()
        while not wait([outcome], _POLL_SECONDS).done:
            # An exchange that is overdue raises by itself, and names the rank.
            overdue = time.monotonic() > self._deadline + _SECONDS_TO_LEARN_WHY
            if (failure := self._store.get("failed")) is not None and not outcome.done():
                raise PeerError(failure)
            if overdue:
                raise PeerError(
                    f"gave up after {self._timeout:g} s in a collective call, so a rank hangs. "
                    "Raise the time-out if the work needs longer."
                )
        if (error := outcome.exception()) and not isinstance(error, SymmGuardError):
            time.sleep(_SECONDS_TO_LEARN_WHY)  # a collective may break because a rank has died
            if (failure := self._store.get("failed")) is not None:
                raise PeerError(failure) from error
        return outcome.result()
