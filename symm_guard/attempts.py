"""Names the present attempt of an elastic job, since its store still holds the keys of the earlier ones.

torchrun's count of restarts will not do, because each agent counts only its own failures. So rank 0 makes up a name.
Every other rank draws a number, and believes only an answer that rank 0 wrote after it had seen that number.
"""

import atexit
import os
import threading
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_POLL_SECONDS = 0.02
_LINGER_SECONDS = 3


class Attempt:
    """One attempt of an elastic job. `name` is None until this rank has heard from rank 0."""

    def __init__(self) -> None:
        self.name: str | None = None
        self._over = threading.Event()
        self._thread: threading.Thread | None = None

    def agree(self, store: Any, rank: int, size: int) -> None:
        """Agree on the name in the background, however long it takes. `store` is a connection for this alone."""
        if rank == 0:
            self.name = uuid.uuid4().hex

        def talk() -> None:
            with suppress(RuntimeError):  # a store that is gone shows in the job's own calls
                self._answer(store, size) if rank == 0 else self._ask(store)

        self._thread = threading.Thread(target=talk, name="symm_guard-attempt", daemon=True)
        self._thread.start()
        atexit.register(self.end)  # a thread that is inside torch as Python exits aborts the process

    def end(self) -> None:
        self._over.set()
        if self._thread is not None:
            self._thread.join(_LINGER_SECONDS)

    def _answer(self, store: Any, size: int) -> None:
        while store.add(f"told/{self.name}", 0) < size - 1:
            store.set("answer", f"{store.add('asked', 0)} {self.name}")
            if self._over.wait(_POLL_SECONDS):
                return

    def _ask(self, store: Any) -> None:
        number = store.add("asked", 1)
        while not self._over.wait(_POLL_SECONDS):
            if store.check(["answer"]):
                seen, name = store.get("answer").decode().split()
                if int(seen) >= number:
                    self.name = name
                    store.add(f"told/{name}", 1)
                    return


_attempts: weakref.WeakKeyDictionary[Any, Attempt] = weakref.WeakKeyDictionary()


def attempt_of_group(group: Any, connect: Callable[[], Any]) -> Attempt:
    """The group's attempt. Each group agrees alone, as it may lack rank 0. `connect` opens its store anew."""
    import torch.distributed as dist

    if group not in _attempts:
        attempt = Attempt()
        if "TORCHELASTIC_RESTART_COUNT" in os.environ:
            for other, earlier in _attempts.items():
                if other not in dist.distributed_c10d._world.pg_map:  # it has been destroyed
                    earlier.end()
            attempt.agree(connect(), dist.get_rank(group), dist.get_world_size(group))
        else:
            attempt.name = "only"
        _attempts[group] = attempt
    return _attempts[group]


def attempt_name() -> str | None:
    """A name for keys that must not outlive a restart. None while the ranks have not agreed on one."""
    import torch.distributed as dist

    if "TORCHELASTIC_RESTART_COUNT" not in os.environ:
        return "only"
    return _attempts.get(dist.group.WORLD, Attempt()).name
