"""Shares `--jobs` between processes. A slot is a lock on a file, so one whose holder is killed is free again."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from typing import NamedTuple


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

        def lock(name: object, timeout: float) -> FileLock:
            file = os.path.join(self.folder, str(name))
            return FileLock(file, timeout, poll_interval=0.01, fallback_to_soft=False, preserve_lock_file=True)

        free = [lock(number, 0) for number in range(self.jobs)]
        with ExitStack() as held:
            # One waiter looks at a time, so whoever frees a slot cannot take it back ahead of the others.
            with lock("queue", -1):
                for slot in cycle(free):
                    with suppress(Timeout):
                        held.enter_context(slot)
                    if sum(each.is_locked for each in free) >= min(wanted, self.jobs):
                        break
                    time.sleep(0.01 if slot is free[-1] else 0)
            yield
