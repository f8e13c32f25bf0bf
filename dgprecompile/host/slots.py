"""Shares `--jobs` between processes. A slot is a lock on a file, so one whose holder is killed is free again."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple


class Slots(NamedTuple):
    folder: str
    jobs: int

    def create(self) -> "Slots":
        Path(self.folder).mkdir()
        for name in ("queue", *map(str, range(self.jobs))):
            Path(self.folder, name).touch()
        return self

    @contextmanager
    def held(self, wanted: int = 1) -> Iterator[None]:
        with ExitStack() as held:
            # One waiter looks at a time, so whoever frees a slot cannot take it back ahead of the others.
            with Path(self.folder, "queue").open() as queue:
                fcntl.flock(queue, fcntl.LOCK_EX)
                for _ in range(min(wanted, self.jobs)):
                    while not self._take_one(held):
                        time.sleep(0.01)
            yield

    def _take_one(self, held: ExitStack) -> bool:
        for number in range(self.jobs):
            with suppress(BlockingIOError), ExitStack() as attempt:
                fcntl.flock(attempt.enter_context(Path(self.folder, str(number)).open()), fcntl.LOCK_EX | fcntl.LOCK_NB)
                held.enter_context(attempt.pop_all())
                return True
        return False
