"""Stubs, with which a rehearsal replaces code that needs a GPU or another rank."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable, Iterator
from opcode import opmap
from typing import Any, NamedTuple


class Stub(NamedTuple):
    """Replaces `module:attribute` with `make(original)`, as that module is imported."""

    target: str
    make: Callable[[Any], Any]
    why: str


def replace(target: str, make: Callable[[Any], Any]) -> None:
    """Import a stub's target, and replace it for good. It is for a build's own process."""
    path, _, name = target.rpartition(".") if "." in target.partition(":")[2] else target.rpartition(":")
    owner = pkgutil.resolve_name(path)
    setattr(owner, name, make(getattr(owner, name)))


def returning(value: Any) -> Callable[[Any], Any]:
    """For `Stub.make`: a function that does nothing but give this value."""
    return lambda original: lambda *args, **kwargs: value


class Nothing(int):
    """A compiled module or kernel that does no work. Its functions give another Nothing, which counts as zero."""

    def __getattr__(self, name: str) -> Nothing:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Nothing:
        return self

    def __getitem__(self, key: Any) -> Nothing:
        return self

    def __iter__(self) -> Iterator[Any]:
        """Yield nothing, or as many items as the caller is unpacking."""
        caller = sys._getframe(1)
        operation, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        return iter([self] * count if operation == opmap["UNPACK_SEQUENCE"] else ())
