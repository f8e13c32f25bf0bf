"""Humming's kernels."""

import shutil
import threading
from functools import partial
from typing import Any

from dgprecompile.core.stubs import replace
from dgprecompile.jits import humming
from dgprecompile.jits.sources import write
from dgprecompile.monitor import compiles
from dgprecompile.monitor.hooks.wrapping import around, forgiven

_NAME = "humming"
_thread = threading.local()


def _compiling(*args: Any, **kwargs: Any) -> Any:
    _thread.has_compiled = True
    return compiles.compiling(_NAME)


def _keeping(compile_code: Any) -> Any:
    def compiled(compiler: Any, *args: Any, **kwargs: Any) -> Any:
        _thread.has_compiled = False
        cubin = compile_code.__func__(compiler, *args, **kwargs)
        with forgiven(_NAME):
            if _thread.has_compiled and compiles.is_learning():
                file = humming.place(compiles.server.roots[_NAME], compiler, *args, **kwargs)
                write(file, partial(shutil.copyfile, cubin))
                compiles.built(_NAME, file.parent)
        return cubin

    return classmethod(compiled)


def _compilers(module: Any) -> None:
    for compiler in module.Compiler.__subclasses__():
        around(f"{module.__name__}:{compiler.__name__}._compile", _compiling)
    replace(f"{module.__name__}:Compiler.compile", _keeping)


def _kernels(module: Any) -> None:
    around(f"{module.__name__}:KernelRuntime.prepare", lambda kernel: compiles.turn(_NAME, kernel.name))


HOOKS = {"humming.jit.compiler": _compilers, "humming.jit.runtime": _kernels}
