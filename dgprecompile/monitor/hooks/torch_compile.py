"""Inductor's graphs, and the choices of its autotuner."""

import json
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

from dgprecompile.core.stubs import replace
from dgprecompile.jits.inductor import entries
from dgprecompile.jits.protocol import TORCH_COMPILE
from dgprecompile.monitor import choices, compiles
from dgprecompile.monitor.hooks.wrapping import after, around, forgiven

_SEARCHES = ("_coordinate_descent_tuning", "_combo_sequential_autotune")


def _turn(*args: Any, **kwargs: Any) -> Any:
    traced = sys.modules["torch"]._guards.TracingContext.get_traced_code()
    return compiles.turn(TORCH_COMPILE, getattr(traced[0], "co_qualname", traced[0].co_name) if traced else "graph")


def _graphs(module: Any) -> None:
    around(f"{module.__name__}:compile_fx", _turn)
    around(f"{module.__name__}:fx_codegen_and_compile", lambda *args, **kwargs: compiles.compiling(TORCH_COMPILE))


def _entries(cache: str, module: Any) -> None:
    def saved(_: None, key: str, content: bytes) -> None:
        if compiles.is_learning():
            entry = Path(getattr(module, cache)._get_tmp_dir_for_key(key), module.sha256_hash(content))
            compiles.built(TORCH_COMPILE, entries.keep_one(compiles.server.roots[TORCH_COMPILE], entry))

    after(f"{module.__name__}:{cache}._write_to_local_cache", saved)


def _progress(kept: bytes) -> int:
    """Inductor saves a choice after each stage of a tuning. Only the first has Triton's hash, and descent is last."""
    choice = json.loads(kept)
    return 0 if choice.get("triton_cache_hash") else 2 if choice.get("found_by_coordesc") else 1


def _choices(module: Any) -> None:
    def key_of(cache: Any) -> list[str]:
        return [os.path.basename(cache.local_cache[1]), cache.configs_hash]

    def read(own: object, cache: Any) -> Any:
        kept = own is None and cache.local_cache and choices.find(TORCH_COMPILE, key_of(cache), _progress)
        return json.loads(kept) if kept else None

    def saved(_: None, cache: Any, *args: Any, **kwargs: Any) -> None:
        if cache.local_cache and compiles.is_learning():
            # Without its time, two servers that chose alike keep one artifact.
            choice = {**cache._read(), "time_taken_ms": 0}
            choices.keep(TORCH_COMPILE, key_of(cache), json.dumps(choice, sort_keys=True).encode())

    after(f"{module.__name__}:AutotuneCache._read", read)
    after(f"{module.__name__}:AutotuneCache.save", saved)


def _choosing(time_all: Any) -> Any:
    """Take the kept choice among a kernel's candidates. Inductor adds some after it has read its own cache."""

    def choose(tuner: Any, *args: Any, **kwargs: Any) -> None:
        key = None
        with forgiven(TORCH_COMPILE):
            key = tuner.filename and os.path.basename(tuner.filename)
            choice = key and choices.find(TORCH_COMPILE, key)
            if chosen := [launcher for launcher in tuner.launchers if str(launcher.config).encode() == choice]:
                tuner.launchers = chosen[:1]
                return
        with compiles.tuning():
            time_all(tuner, *args, **kwargs)
        with forgiven(TORCH_COMPILE):
            if key:
                choices.keep(TORCH_COMPILE, key, str(tuner.launchers[0].config).encode())

    return choose


def _tuner(module: Any) -> None:
    replace(f"{module.__name__}:CachingAutotuner.autotune_to_one_config", _choosing)
    for name in filter(partial(hasattr, module.CachingAutotuner), _SEARCHES):
        around(f"{module.__name__}:CachingAutotuner.{name}", lambda *args, **kwargs: compiles.tuning())


HOOKS = {
    "torch._inductor.compile_fx": _graphs,
    **{module: partial(_entries, cache) for module, cache in entries.CACHES.items()},
    "torch._inductor.runtime.autotune_cache": _choices,
    "torch._inductor.runtime.triton_heuristics": _tuner,
}
