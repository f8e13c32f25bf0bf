"""Traces one call of a layer: which of the engine's functions it ran, and what it asked of the JITs."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from inspect import CO_GENERATOR, CO_VARARGS, CO_VARKEYWORDS
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from dgprecompile.host.library import package_folder
from dgprecompile.rehearsal.stage.likeness import outline

Function = tuple[str, int]  # its file and line

_OURS = Path(__file__).parents[2]
# Every request to a JIT, and every launch of what one compiled, is a call into these.
_STAND_INS = tuple(str(_OURS / part) for part in ("jits", "tracing", "core/stubs.py"))

os.register_at_fork(after_in_child=lambda: sys.settrace(None))  # a build may start inside a layer


class Trace(NamedTuple):
    functions: set[Function]
    requests: set[Any]  # each call of a stand-in, with the outline of its arguments

    def covers(self, other: "Trace") -> bool:
        """Whether the other did nothing more. It may do less, since the first to need a thing also sets it up."""
        return other.functions <= self.functions and other.requests <= self.requests


@cache
def _role_of(file: str) -> str:
    if file.startswith(_STAND_INS):
        return "stand-in"
    is_python = "-packages/" not in file and file.startswith(("<frozen", sysconfig.get_path("stdlib")))
    folders = (_OURS, *(package_folder(name) for name in ("torch", "triton")))
    return "library" if is_python or any(file.startswith(f"{folder}/") for folder in folders) else "engine"


def _of_a_kernel(value: Any) -> Any:
    """A kernel, a module or a stand-in is the same only as itself, and a grid's function goes by its code."""
    if isinstance(value, sys.modules["torch"].nn.Module):  # a part of the layer, which has been compared
        return type(value)
    is_ours = type(value).__module__.startswith("dgprecompile.")
    return id(getattr(value, "__code__", value)) if is_ours or callable(value) else None


def _request(frame: FrameType) -> Any:
    """A stand-in's call. It marks an argument that chooses no kernel by a leading underscore."""
    code, values = frame.f_code, frame.f_locals
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)).bit_count()
    arguments = [values.get(name) for name in code.co_varnames[:count] if not name.startswith("_")]
    return code.co_filename, code.co_firstlineno, outline(arguments, _of_a_kernel)


@contextmanager
def traced() -> Iterator[Trace]:
    trace, earlier = Trace(set(), set()), sys.gettrace()

    def on_call(frame: Any, event: str, value: object) -> None:
        code = frame.f_code  # only once, since each read runs the audit hooks
        if (role := _role_of(file := code.co_filename)) == "engine":
            trace.functions.add((file, code.co_firstlineno))
        elif role == "stand-in":
            is_resumed = code.co_flags & CO_GENERATOR
            if not is_resumed and _role_of(frame.f_back.f_code.co_filename) != role:
                trace.requests.add(_request(frame))

    sys.settrace(on_call)
    try:
        yield trace
    finally:
        sys.settrace(earlier)
