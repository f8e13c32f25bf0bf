"""TileLang's kernels."""

import os
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from dgprecompile.core.stubs import Nothing, Stub
from dgprecompile.jits.protocol import NEVER_RUNS, OtherJit, Unit, Workshop

_VARIABLE = "TILELANG_CACHE_DIR"


class TileLang(OtherJit):
    name = package = "tilelang"

    def folder(self, variables: Mapping[str, str]) -> str:
        return variables.get(_VARIABLE) or "~/.tilelang/cache"

    def stubs(self, workshop: Workshop) -> list[Stub]:
        return [Stub("tilelang:jit", lambda jit: partial(_decorate, workshop, jit), NEVER_RUNS)]


def _decorate(workshop: Workshop, jit: Any, function: Any = None, **options: Any) -> Any:
    if function is None:
        return partial(_decorate, workshop, jit, **options)
    if workshop.takes("tilelang"):
        with workshop.asking("tilelang"):
            kernel = jit(function, **options)
            kernel.compile = partial(_request, workshop, kernel, function.__name__)
            return partial(_call, workshop, kernel)
    return Nothing()


def _call(workshop: Workshop, kernel: Any, *args: Any, **kwargs: Any) -> Nothing:
    """TileLang itself tells which calls need another kernel."""
    if workshop.takes("tilelang"):
        with workshop.asking("tilelang"):
            kernel(*args, **kwargs)
    return Nothing()


def _request(workshop: Workshop, kernel: Any, name: str, *args: Any, **kwargs: Any) -> Nothing:
    folder = workshop.real_folder("tilelang", sys.modules["tilelang"].env.TILELANG_CACHE_DIR)

    def build() -> list[Unit]:
        caches, used = sys.modules["tilelang.cache.kernel_cache"].KernelCache, set()
        path_of = caches._get_cache_path

        def noting(cache: Any, key: str) -> Any:
            used.add(path := path_of(cache, key))
            return path

        os.environ[_VARIABLE], caches._get_cache_path = folder, noting
        caches._create_dirs()
        caches._memory_cache.clear()
        type(kernel).compile(kernel, *args, **kwargs)
        return list(map(Unit, used))

    workshop.later("tilelang", name, build)
    return Nothing()
