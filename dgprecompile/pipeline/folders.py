"""Which cache is meant. Each entry point resolves that once, here."""

import os
from contextlib import suppress
from pathlib import Path

from dgprecompile.cache.store import Cache
from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.core.jits import OLD_JIT
from dgprecompile.core.variables import Variables
from dgprecompile.engines import ENGINES, choose_engine, find_library

CacheDir = str | os.PathLike[str] | None


def open_cache(cache_dir: CacheDir, *engines: str | None) -> Cache:
    """The folder that was asked for, or else the one that these engines will read. It works without DeepGEMM."""
    chosen, jit = list(dict.fromkeys(map(choose_engine, engines))), OLD_JIT
    if cache_dir is None:
        folders = sorted({engine.cache_folder(Variables(os.environ)) for engine in chosen})
        if len(folders) > 1:
            raise InputError(f"the engines read different caches ({' and '.join(folders)}). Name one with --cache-dir.")
        cache_dir = folders[0]
    with suppress(SetupError):
        jit = find_library(chosen[0].name).jit
    return Cache.open(os.fspath(cache_dir), jit)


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
