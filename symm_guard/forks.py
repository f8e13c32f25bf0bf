"""Takes descriptors away from this process's forks, which would keep them open after its death."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

_finders: list[Callable[[], Iterable[int]]] = []


@contextmanager
def kept_from_forks(find: Callable[[], Iterable[int]]) -> Iterator[None]:
    """Take the descriptors that `find` lists away from each fork made in this block. `find` runs in the fork."""
    _finders.append(find)
    try:
        yield
    finally:
        with suppress(ValueError):  # in a fork
            _finders.remove(find)


def _in_fork() -> None:
    while _finders:
        with suppress(OSError), open(os.devnull) as null:
            for descriptor in _finders.pop()():
                os.dup2(null.fileno(), descriptor, inheritable=False)  # its owner may still close that number


os.register_at_fork(after_in_child=_in_fork)
