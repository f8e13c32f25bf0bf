"""TileLang's kernels."""

from typing import Any

from dgprecompile.monitor import compiles
from dgprecompile.monitor.hooks.wrapping import after, around

_NAME = "tilelang"


def _kernels(module: Any) -> None:
    def name_of(function: Any) -> str:
        return str(getattr(getattr(function, "orig_func", function), "__name__", ""))

    around("tilelang.jit:JITImpl.compile", lambda own, *args, **kwargs: compiles.turn(_NAME, name_of(own.func)))
    around("tilelang.jit.kernel:JITKernel._compile_and_create_adapter", lambda *_, **__: compiles.compiling(_NAME))


def _cache(module: Any) -> None:
    def saved(_: None, cache: Any, key: str, *args: Any, **kwargs: Any) -> None:
        compiles.built(_NAME, cache._get_cache_path(key))

    after(f"{module.__name__}:KernelCache._save_kernel_to_disk", saved)


HOOKS = {"tilelang.jit": _kernels, "tilelang.cache.kernel_cache": _cache}
