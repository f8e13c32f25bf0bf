"""Finds the cache folder that was asked for, or that a server will read."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dgprecompile.cache.local import Cache
from dgprecompile.cache.roots import under_one_root
from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.core.plan import Plan
from dgprecompile.core.variables import Changes, Variables, server_variables
from dgprecompile.engines import ENGINES, choose_engine, find_library, installed_engines
from dgprecompile.engines.engine import Engine
from dgprecompile.engines.shell import UNKNOWN_VALUE

CacheDir = str | os.PathLike[str] | None


def open_cache(cache_dir: CacheDir, engine: str | None, variables: Changes = ()) -> Cache:
    """The folder that was asked for, or else the one that this engine will read. It works without DeepGEMM."""
    return _open(cache_dir, [(engine, variables)])


def cache_for(plans: Iterable[Plan], cache_dir: CacheDir) -> Cache:
    """The folder that was asked for, or else the one that these plans' servers will read, given their variables."""
    return _open(cache_dir, [(None if plan.engine_assumed else plan.engine, plan.cache_variables) for plan in plans])


def variables_of(plan: Plan) -> Variables:
    return server_variables(plan.cache_variables)


def _folder(engine: Engine[Any], changes: Changes) -> str:
    variables = server_variables(changes)
    variables.update(under_one_root(engine, variables))
    folder, home = engine.cache_folder(variables), os.path.expanduser("~")
    named = any(value and folder.startswith(value) for name, value in variables.items() if "CACHE_" in name)
    if (theirs := dict(changes).get("HOME")) and not named and Path(folder).is_relative_to(home):
        folder = os.path.join(theirs, os.path.relpath(folder, home))
    if changes and UNKNOWN_VALUE.search(folder):
        raise InputError(
            f"the server's cache is {folder!r}, with a value that is not known here. Set that variable, "
            "or name the folder with --cache-dir."
        )
    return folder


def _own_folder(engine: str | None, changes: Changes) -> str | None:
    """DG_JIT_CACHE_DIR, if no engine is named or installed: the server is then the user's own, and reads it itself."""
    return None if engine or installed_engines() else server_variables(changes).get("DG_JIT_CACHE_DIR")


def _open(cache_dir: CacheDir, servers: list[tuple[str | None, Changes]]) -> Cache:
    engines = [choose_engine(name).name for name, _ in servers]
    if cache_dir is None:
        folders = sorted({_own_folder(*each) or _folder(choose_engine(each[0]), each[1]) for each in set(servers)})
        if len(folders) > 1:
            raise InputError(f"the engines read different caches ({' and '.join(folders)}). Name one with --cache-dir.")
        cache_dir = folders[0]
    roots = [setting := os.fspath(cache_dir)]
    with suppress(SetupError):
        roots = setting.split(":") if find_library(engines[0]).jit.several_roots else roots
    if not all(roots):
        raise InputError(f"the cache folder is {setting!r}; expected a path, or paths joined by single colons.")
    first, *others = map(os.path.expanduser, roots)
    return Cache(first, others)


def caches_elsewhere(cache: Cache) -> list[str]:
    """Filled caches in the folders that other engines and versions use."""
    variables = Variables(os.environ)
    places = {"~/.deep_gemm": "DeepGEMM by itself", "~/.dj": "DeepGEMM's new JIT by itself"}
    for engine in ENGINES.values():
        places |= engine.usual_folders(variables)
    places |= {variables.get(e.cache_variable, "").partition(":")[0]: e.cache_variable for e in ENGINES.values()}
    readers = {Path(os.path.abspath(os.path.expanduser(place))): reader for place, reader in places.items() if place}
    found = []
    for folder, reader in readers.items():
        with suppress(SetupError):
            if folder.resolve() != cache.root.resolve() and (count := len(Cache(folder).entry_names())):
                found.append(f"{folder}, the folder of {reader}, holds {count} kernels")
    return found
