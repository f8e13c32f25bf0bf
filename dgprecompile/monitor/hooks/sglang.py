"""SGLang's own modules."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from dgprecompile.monitor import compiles
from dgprecompile.monitor.hooks.wrapping import after, around

_NAME = "sglang"


def _turn(*args: Any, **kwargs: Any) -> Any:
    return compiles.turn(_NAME, "_".join(map(str, args)))


def _recent(loader: Any) -> None:
    def committed(library: Path | None, *args: Any, **kwargs: Any) -> None:
        if library:
            compiles.built(_NAME, library.parent)

    around(f"{loader.__name__}:load_jit", _turn)
    around(f"{loader.ninja.__name__}:build", lambda **kwargs: compiles.compiling(_NAME))
    after(f"{loader.cache.__name__}:commit_build", committed)


def _built_at(folder: Path) -> int | None:
    return max((library.stat().st_mtime_ns for library in folder.glob("*.so")), default=None)


@contextmanager
def _building(folder: Path, before: int | None) -> Iterator[None]:
    with compiles.compiling(_NAME, product=partial(_built_at, folder)):
        yield
    if before is None:
        compiles.built(_NAME, folder)


def _through_tvm_ffi(module: Any) -> None:
    def build(folder: str) -> Any:
        return _building(Path(folder), _built_at(Path(folder))) if "sgl_kernel_jit_" in folder else nullcontext()

    around(f"{module.__name__}:load_jit", _turn)
    around("tvm_ffi.cpp.extension:build_ninja", build)


HOOKS = {"sglang.kernels.jit.utils.compile.loader": _recent, "sglang.jit_kernel.utils.compile": _through_tvm_ffi}
