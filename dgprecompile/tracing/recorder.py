"""Notes each distinct DeepGEMM call: function, shapes, strides, dtypes, options and settings. Never contents."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from dgprecompile.core.gpus import Gpu
from dgprecompile.core.imports import AfterImport
from dgprecompile.core.warmup import DeepGemm, Dtype, Operand, recorded
from dgprecompile.engines import DEEP_GEMM_MODULES
from dgprecompile.host.gpu import current_gpu
from dgprecompile.tracing import recording

log = logging.getLogger(__name__)

# Any other function with such a name launches kernels that a recording cannot hold.
_LAUNCHES = re.compile(
    r"(?!_|cublaslt|calc_|get_(?!.*metadata)|set_|transform_weights).*(gemm|logits|einsum|mega_|_sf_).*"
)


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Append the DeepGEMM calls that this process makes meanwhile to `path`, for `bake --replay`.

    Every rank may record to the same file. DeepGEMM may be imported before, or inside.
    """
    recording.prepare(Path(path))
    recorder = Recorder(os.path.abspath(path))
    importing = AfterImport(DEEP_GEMM_MODULES, recorder.watch)
    try:
        yield
    finally:
        importing.cancel()
        recorder.stop()


def _describe(value: Any, torch: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Operand(str(value.dtype).removeprefix("torch."), tuple(value.shape), value.stride())
    if isinstance(value, tuple | list):
        return tuple([_describe(item, torch) for item in value])
    if isinstance(value, torch.dtype):
        return Dtype(str(value).removeprefix("torch."))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if hasattr(value, "__index__"):
        return int(value)
    raise ValueError(f"one of its arguments is a {type(value).__name__}")


def _replace_everywhere(replacements: dict[int, Any]) -> None:
    """Replace objects in every module's globals, since servers hold copies made by `from deep_gemm import ...`."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and not module.__name__.endswith("._C"):
            for name, value in list(vars(module).items()):
                if id(value) in replacements:
                    setattr(module, name, replacements[id(value)])


class Recorder:
    def __init__(self, path: str) -> None:
        self._path = path
        self._active = True
        self._seen: set[Any] = set()
        self._warned: set[str] = set()
        self._last_set: dict[str, Any] = {}  # settings that DeepGEMM has no getter for
        self._pairs: list[tuple[Any, Any]] = []  # each function, and its wrapper
        self._gpu: Gpu | None = None

    def watch(self, module: ModuleType) -> None:
        library, wrappers = DeepGemm(module), {}
        getters = {name: library.find(setting.getter) for name, setting in library.SETTINGS.items()}

        def wrap(name: str, note: Callable[..., None]) -> None:
            original = getattr(module, name, None)
            if not callable(original) or isinstance(original, type) or id(original) in wrappers:
                return

            @wraps(original, updated=())
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)  # first: a call that DeepGEMM rejects is not worth replaying
                if self._active:
                    note(args, kwargs)
                return result

            wrappers[id(original)] = wrapper
            self._pairs.append((original, wrapper))

        def note_setting(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self._last_set[name] = (*args, *kwargs.values())[0]

        for function in recorded.FUNCTIONS:
            wrap(function, partial(self.note, function, library.compiled_dims(function), getters))
        for function in filter(_LAUNCHES.fullmatch, dir(module)):
            wrap(function, partial(self.note, function, "", getters))
        for name, setting in library.SETTINGS.items():
            if getters[name] is None:
                wrap(setting.setter, partial(note_setting, name))
        _replace_everywhere(wrappers)

    def stop(self) -> None:
        self._active = False
        _replace_everywhere({id(wrapper): original for original, wrapper in self._pairs})

    def note(
        self, function: str, default_dims: str, getters: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        torch = sys.modules["torch"]
        try:
            if function not in recorded.FUNCTIONS:
                raise ValueError("replay does not know it")
            settings = {**self._last_set, **{name: getter() for name, getter in getters.items() if getter}}
            key = _describe((function, args, list(kwargs.items()), list(settings.items())), torch)
            if key not in self._seen:
                self._seen.add(key)
                options = dict(key[2])
                # Some builds compile M in by default, and replay must not take that call for one of any M.
                if "m" in default_dims and not any(isinstance(v, str) for v in args):
                    options.setdefault("compiled_dims", default_dims)
                self.write(self._line(function, key[1], options, dict(key[3])))
        except (ValueError, OSError) as error:  # recording must never take a server down
            self.cannot_replay(function, error)

    def cannot_replay(self, function: str, reason: object) -> None:
        if function not in self._warned:
            self._warned.add(function)
            log.warning("dgprecompile cannot record %s: %s", function, reason)
            with suppress(OSError):
                self.write(recording.gap_for(function, reason))

    def _line(
        self, function: str, args: tuple[Any, ...], kwargs: dict[str, Any], settings: dict[str, Any]
    ) -> dict[str, Any]:
        self._gpu = self._gpu or current_gpu()
        usual = {name: setting.default for name, setting in DeepGemm.SETTINGS.items()} | {"num_sms": self._gpu.num_sms}
        line = {
            "function": function,
            "args": recorded.encode(args),
            "kwargs": {name: recorded.encode(value) for name, value in kwargs.items()},
            "settings": {name: recorded.encode(value) for name, value in settings.items() if value != usual[name]},
            "gpu": self._gpu.spec,
        }
        recorded.to_shape(line)  # raises for a call that could not be replayed
        return line

    def write(self, line: dict[str, Any]) -> None:
        # One append is one system call, so the lines of different ranks do not mix.
        with open(self._path, "ab", buffering=0) as stream:
            stream.write(recording.line_for(line))
