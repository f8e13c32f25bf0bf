"""SGLang's own C++ and CUDA modules, which it builds with ninja and loads through tvm-ffi."""

import dis
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from dgprecompile.core.stubs import Stub
from dgprecompile.host.library import package_folder
from dgprecompile.jits.protocol import OtherJit, Unit, Workshop

_RECENT = "sglang.kernels.jit.utils"


def _is_recent() -> bool:
    folder = package_folder("sglang")
    return folder is None or (folder / "kernels" / "jit" / "utils" / "compile").is_dir()


def _setting() -> tuple[str, str]:
    """The variable that names its cache, and the default."""
    return (
        ("SGLANG_JIT_CACHE_DIR", "~/.cache/sglang/jit") if _is_recent() else ("TVM_FFI_CACHE_DIR", "~/.cache/tvm-ffi")
    )


class SglangJit(OtherJit):
    name = package = "sglang"

    def folder(self, variables: Mapping[str, str]) -> str:
        variable, default = _setting()
        return variables.get(variable) or default

    def stubs(self, workshop: Workshop) -> list[Stub]:
        requests, slow = _Requests(workshop), "each module takes ten seconds to compile"
        if not _is_recent():
            return [Stub("sglang.jit_kernel.utils.compile:load_jit", requests.module, slow)]
        probe = "it would compile a module to ask the dry device, which can only guess"
        return [
            Stub(f"{_RECENT}.compile.loader:load_jit", requests.module, slow),
            Stub(f"{_RECENT}.occupancy:get_max_active_clusters", requests.occupancy, probe),
        ]


class _Requests:
    def __init__(self, workshop: Workshop) -> None:
        self._workshop = workshop
        self._misled: set[CodeType] = set()  # the functions that were given a guess

    def occupancy(self, original: Any) -> Any:
        def guess(*args: Any, **kwargs: Any) -> int:
            self._misled.add(sys._getframe(1).f_code)
            self._workshop.leave("sglang", "its probe of the GPU's occupancy")
            return 8

        return guess

    def module(self, load_jit: Any) -> Any:
        def request(*args: Any, **kwargs: Any) -> _Module:
            load, name = partial(load_jit, *args, **kwargs), "_".join(map(str, args))
            if sys._getframe(1).f_code in self._misled:
                self._workshop.leave("sglang", f"{name}, which is built for the GPU's occupancy")
            elif self._workshop.takes("sglang"):
                with self._workshop.asking("sglang"):
                    return _Module(self._baked(name, load))
            return _Module(load)

        return request

    def _baked(self, name: str, load: Callable[[], Any]) -> Callable[[], Any]:
        own = sys.modules[f"{_RECENT}.compile.cache"].cache_root() if _is_recent() else Path(_setting()[1]).expanduser()
        folder = self._workshop.real_folder("sglang", own)
        built = self._workshop.now("sglang", name, partial(_build, load, folder))
        return lambda: _load_from(folder, load) if built() else load()


def _load_from(folder: str, load: Callable[[], Any]) -> Any:
    os.environ[_setting()[0]] = folder
    try:
        return load()
    finally:
        del os.environ[_setting()[0]]


def _build(load: Callable[[], Any], folder: str) -> list[Unit]:
    """The loader does not say which library it took, but the process's own map does."""

    def libraries() -> set[str]:
        pattern = rf" {re.escape(os.path.realpath(folder))}/(.*)/[^/]+\.so$"
        return set(re.findall(pattern, Path("/proc/self/maps").read_text(), re.MULTILINE))

    before, _module = libraries(), _load_from(folder, load)
    return [Unit(f"{folder}/{name}") for name in libraries() - before]


class _Module:
    """Most of these kernels only write into tensors, so a module is loaded only once a caller wants an answer."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load = cache(load)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def call(*args: Any) -> Any:
            return None if _drops_result(sys._getframe(1)) else getattr(self._load(), name)(*args)

        return call


@cache
def _next_step(code: CodeType, offset: int) -> str:
    return next(step for step in dis.get_instructions(code) if step.offset > offset).opname


def _drops_result(caller: FrameType) -> bool:
    """Whether the result of the call that this frame is making is thrown away, here or by whoever it is returned to."""
    while (step := _next_step(caller.f_code, caller.f_lasti)) == "RETURN_VALUE" and caller.f_back:
        caller = caller.f_back
    return step == "POP_TOP"
