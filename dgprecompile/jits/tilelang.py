"""TileLang's kernels."""

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from dgprecompile.core.stubs import Nothing, Stub
from dgprecompile.jits.protocol import NEVER_RUNS, Builds, OtherJit


class TileLang(OtherJit):
    name = package = "tilelang"
    variable = "TILELANG_CACHE_DIR"

    def default(self, variables: Mapping[str, str]) -> str:
        return "~/.tilelang/cache"

    def stubs(self, builds: Builds) -> list[Stub]:
        return [Stub("tilelang:jit", lambda jit: partial(_decorate, builds, jit), NEVER_RUNS)]


def _decorate(builds: Builds, jit: Any, function: Any = None, **options: Any) -> Any:
    if function is None:
        return partial(_decorate, builds, jit, **options)
    if builds.takes("tilelang"):
        with builds.asking("tilelang"):
            kernel = jit(function, **options)
            kernel.compile = partial(_request, builds, kernel, function.__name__)
            return _Kernel(builds, kernel)
    return _Kernel(builds, Nothing())


class _Kernel:
    """What `tilelang.jit` gives. Each way of compiling goes to TileLang, which itself tells which kernel is meant."""

    def __init__(self, builds: Builds, kernel: Any) -> None:
        self._builds, self._kernel = builds, kernel

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Nothing:
        return self._ask(partial(self._kernel, *args, **kwargs))

    def compile(self, *args: Any, **kwargs: Any) -> Nothing:
        return self._ask(partial(self._kernel.compile, *args, **kwargs))

    def par_compile(self, configs: Iterable[Any], *args: Any, **kwargs: Any) -> list[Nothing]:
        return [self.compile(**config) if isinstance(config, dict) else self.compile(*config) for config in configs]

    def _ask(self, request: Callable[[], Any]) -> Nothing:
        if self._builds.takes("tilelang"):
            with self._builds.asking("tilelang"):
                request()
        return Nothing()


def _request(builds: Builds, kernel: Any, name: str, *args: Any, **kwargs: Any) -> Nothing:
    builds.check_cache("tilelang", sys.modules["tilelang"].env.TILELANG_CACHE_DIR)
    # A compile settles whether the function returns its kernel or is one, and vLLM then asks for the kernel's key.
    getattr(kernel, "initialize_jit_mode", Nothing())(*args, **kwargs)

    def build() -> set[str]:
        caches, used = sys.modules["tilelang.cache.kernel_cache"].KernelCache, set()
        path_of = caches._get_cache_path

        def noting(cache: Any, key: str) -> Any:
            used.add(path := path_of(cache, key))
            return path

        caches._get_cache_path = noting
        caches._memory_cache.clear()
        type(kernel).compile(kernel, *args, **kwargs)
        return used

    builds.later("tilelang", name, build)
    return Nothing()
