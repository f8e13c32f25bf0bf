"""CuTe DSL's kernels, whoever compiles them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from dgprecompile.jits import cute_code
from dgprecompile.monitor import compiles
from dgprecompile.monitor.hooks.wrapping import around, forgiven

_NAME = "cute_dsl"


def _turn(compiler: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    return compiles.turn(_NAME, getattr(function, "__name__", type(function).__name__))


def _passes(compiler: Any, module: Any, pipeline: str, *args: Any, **kwargs: Any) -> Any:
    if pipeline == cute_code.NO_PASSES:
        return nullcontext()
    folder = cute_code.place(compiles.server.roots[_NAME], module, pipeline) if compiles.is_learning() else None
    return _compiling(compiler, compiler._post_compile_hook, folder)


@contextmanager
def _compiling(compiler: Any, own_hook: Any, folder: Path | None) -> Iterator[None]:
    """Keep the code before the caller's own hook adds an entry point, which its key does not cover."""

    def keep(module: Any) -> None:
        with forgiven(_NAME):
            if folder:
                cute_code.keep(folder, module)
                compiles.built(_NAME, folder)
        if own_hook:
            own_hook(module)

    compiler._post_compile_hook = keep
    try:
        with compiles.compiling(_NAME, key=folder.name if folder else ""):
            yield
    finally:
        compiler._post_compile_hook = own_hook


def _kernels(module: Any) -> None:
    around(f"{module.__name__}:CompileCallable.__call__", _turn)
    around(f"{module.__name__}:Compiler.compile", _passes)


HOOKS = {"cutlass.base_dsl.compiler": _kernels}
