"""Stubs, with which a rehearsal replaces code that needs a GPU or another rank."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from opcode import opmap
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple


class MovedError(Exception):
    """A stub's target is not where it was."""


class Stub(NamedTuple):
    """Replaces `module:attribute` with `make(original)`, as that module is imported."""

    target: str
    make: Callable[[Any], Any]
    why: str
    optional: bool = False  # only some releases have the target


def replace(target: str, make: Callable[[Any], Any]) -> None:
    """Import `module:attribute`, and replace it with `make(original)` for good. Raises MovedError if it is gone."""
    name, _, path = target.partition(":")
    replace_in(importlib.import_module(name), path, make)


def replace_in(module: ModuleType, path: str, make: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Replace the attribute at a dotted `path`, and return it with its replacement. Raises MovedError if it is gone."""
    parents, _, name = path.rpartition(".")
    try:
        owner = attrgetter(parents)(module) if parents else module
        original = getattr(owner, name)
    except AttributeError:
        raise MovedError(f"found no {module.__name__}:{path}") from None
    replacement = make(original)
    static = inspect.isclass(owner) and isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(replacement) if static else replacement)
    return original, replacement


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
