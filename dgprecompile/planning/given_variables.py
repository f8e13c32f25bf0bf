"""Picks the variables that a plan keeps, of those that a command gives the server. The others may be secrets."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dgprecompile.core.errors import SetupError
from dgprecompile.core.fingerprint import HARMLESS_VARIABLE, KNOWN_VARIABLES
from dgprecompile.core.variables import Changes, server_variables
from dgprecompile.engines import find_library
from dgprecompile.engines.engine import Engine
from dgprecompile.engines.shell import UNKNOWN_VALUE

_TOOLKIT = ("CUDA_HOME", "CUDA_PATH")
_NVCC = ("DG_JIT_NVCC_COMPILER", "DJ_JIT_NVCC_COMPILER", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


def for_the_cache(changes: Mapping[str, str | None]) -> Changes:
    """The variables that choose the server's cache, or decide who opens it."""
    endings = ("CACHE_DIR", "CACHE_ROOT", "CACHE_HOME", "_PLUGINS", "DEEPGEMM_PRECOMPILE")
    return tuple((n, v) for n, v in changes.items() if n.endswith(endings) or n in ("HOME", "DGPRECOMPILE"))


def for_the_stack(changes: Mapping[str, str | None], engine: Engine[Any]) -> tuple[Changes, list[str]]:
    """The variables that choose nvcc or are in DeepGEMM's keys, and a message for each whose value is not known."""
    chosen_by_path = not any(map(server_variables(changes).get, _TOOLKIT))
    names = (*_TOOLKIT, *_NVCC, *engine.nvrtc_switches, *["PATH"] * chosen_by_path)
    given = {name: value for name, value in changes.items() if name in names or _in_keys(name, engine)}
    unknown = [name for name, value in given.items() if UNKNOWN_VALUE.search(value or "")]
    doubts = [f"the value of {name} is not known, and may change every kernel's key. Write it in." for name in unknown]
    return tuple(sorted((name, value) for name, value in given.items() if name not in unknown)), doubts


def _in_keys(name: str, engine: Engine[Any]) -> bool:
    if not name.startswith(("DG_", "DJ_")) or HARMLESS_VARIABLE.fullmatch(name):
        return False
    with suppress(SetupError):
        return find_library(engine.name).reads(name)
    return name in KNOWN_VARIABLES
