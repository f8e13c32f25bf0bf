"""Shares `--jobs` between processes. A slot is a lock on a file, so one whose holder is killed is free again."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from typing import NamedTuple

_LEAST_PAUSE, _MOST_PAUSE = 0.01, 0.25


class Slots(NamedTuple):
    folder: str
    jobs: int
    memory: int  # the bytes that the slots have between them

    def fit(self, compilers: int, each: int) -> tuple[int, int]:
        """How many compilers of `each` bytes may run at once, which is at least one, and the slots that they take."""
        running = max(1, min(compilers, self.jobs, self.memory // each))
        return running, min(self.jobs, max(running, -(-running * each * self.jobs // max(self.memory, 1))))

    @contextmanager
    def held(self, wanted: int = 1) -> Iterator[None]:
        from filelock import FileLock, Timeout

        def lock(name: object) -> FileLock:
            return FileLock(os.path.join(self.folder, str(name)), 0, fallback_to_soft=False, preserve_lock_file=True)

        def take(locks: list[FileLock], count: int, holder: ExitStack) -> None:
            for each in cycle(locks):
                with suppress(Timeout):
                    holder.enter_context(each)
                if sum(own.is_locked for own in locks) >= count:
                    return
                if each is locks[-1]:  # a long wait looks less often, since each look takes time from the compilers
                    time.sleep(min(_MOST_PAUSE, _LEAST_PAUSE + (time.monotonic() - started) / 100))

        started = time.monotonic()
        with ExitStack() as held:
            # One waiter looks at a time, so whoever frees a slot cannot take it back ahead of the others.
            with ExitStack() as queued:
                take([lock("queue")], 1, queued)
                take([lock(number) for number in range(self.jobs)], min(wanted, self.jobs), held)
            yield
