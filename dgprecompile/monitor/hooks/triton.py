"""Triton's kernels, its host libraries and its autotuner."""

import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from dgprecompile.core.fingerprint import digest
from dgprecompile.core.stubs import replace
from dgprecompile.jits.protocol import TORCH_COMPILE
from dgprecompile.monitor import choices, compiles
from dgprecompile.monitor.hooks.wrapping import after, around, forgiven

_MANAGER = "triton.runtime.cache:FileCacheManager"
_thread = threading.local()


def _look_up(src: Any, target: Any = None, options: Any = None, *rest: Any, **more: Any) -> Any:
    is_inductors = getattr(getattr(src, "fn", None), "__module__", "").startswith("torch._inductor")
    name, key = getattr(src, "name", str(src)), src if isinstance(src, str) else src.hash()
    return _compile_on_miss(name, TORCH_COMPILE if is_inductors else "triton", digest([key, str(options)]))


@contextmanager
def _compile_on_miss(name: str, jit: str, key: str) -> Iterator[None]:
    """One function both looks a kernel up and compiles it. It asks for the compiler's stages only after a miss."""
    with compiles.turn("triton", name), ExitStack() as rest:
        _thread.on_miss = lambda: rest.enter_context(compiles.compiling(jit, name, key))
        try:
            yield
        finally:
            _thread.on_miss = None


@contextmanager
def _missed(*args: Any, **kwargs: Any) -> Iterator[None]:
    if on_miss := getattr(_thread, "on_miss", None):
        on_miss()
    yield


def _kernels(module: Any) -> None:
    around("triton.backends.nvidia.compiler:CUDABackend.add_stages", _missed)
    around(f"{module.__name__}:compile", _look_up)
    # The group's file is the last of a kernel's.
    after(f"{_MANAGER}.put_group", lambda _, manager, *args: compiles.built("triton", manager.cache_dir))


def _libraries(module: Any) -> None:
    def put(path: str, manager: Any, *args: Any, **kwargs: Any) -> None:
        if path.endswith(".so"):
            compiles.built("triton", manager.cache_dir)

    around(f"{module.__name__}:_build", lambda name, *args, **kwargs: compiles.compiling("triton", name))
    after(f"{_MANAGER}.put", put)


def _driver(module: Any) -> None:
    around(f"{module.__name__}:CudaUtils.__init__", lambda utils: compiles.turn("triton", "cuda_utils"))


def _autotuner(module: Any) -> None:
    """Keep its choices. Triton's own cache of them is off by default, and its key does not hold the GPU's model."""

    def choosing(check_disk_cache: Any) -> Any:
        def choose(tuner: Any, tuning_key: Any, configs: Sequence[Any], time_all: Callable[[], None]) -> bool:
            key = None

            def tune() -> None:
                with compiles.tuning():
                    time_all()
                with forgiven(module.__name__):
                    if key and tuner.cache[tuning_key] in configs:
                        choices.keep("triton", key, json.dumps(configs.index(tuner.cache[tuning_key])).encode())

            with forgiven(module.__name__):
                kernel = tuner.fn
                while not hasattr(kernel, "cache_key"):
                    kernel = kernel.fn
                if os.environ.get("TRITON_CACHE_AUTOTUNING") != "0":
                    key = [kernel.cache_key, str(tuning_key), list(map(str, configs))]
                if key and (choice := choices.find("triton", key)):
                    tuner.cache[tuning_key] = configs[json.loads(choice)]
                    return True
            if vars(tuner).get("cache_results"):
                return bool(check_disk_cache(tuner, tuning_key, configs, tune))
            tune()
            return False

        return choose

    replace(f"{module.__name__}:Autotuner.check_disk_cache", choosing)
    module.Autotuner.cache_results = property(lambda _: True, lambda own, on: vars(own).update(cache_results=on))


HOOKS = {
    "triton.compiler.compiler": _kernels,
    "triton.backends.nvidia.driver": _driver,
    "triton.runtime.build": _libraries,
    "triton.runtime.autotuner": _autotuner,
}
