"""Triton's kernels, the host library that launches each, and the one that talks to the driver."""

import importlib
import os
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from dgprecompile.core.stubs import Nothing, Stub
from dgprecompile.jits.protocol import NEVER_RUNS, Builds, OtherJit
from dgprecompile.jits.triton_launches import CallSites

_DRIVER = "triton.backends.nvidia.driver"
_GROUP = "__grp__"

# The driver's folder is in a key, and a machine with no GPU cannot ask for it. Container runtimes use these.
_DRIVER_FOLDERS = ("/usr/lib/{}-linux-gnu", "/lib/{}-linux-gnu", "/usr/local/nvidia/lib64", "/usr/lib64", "/lib64")

# The autotuner passes over a candidate that fails in these ways.
_UNFIT = ("CompileTimeAssertionFailure", "OutOfResources", "PTXASError")

# For each line that launches a kernel: the variants that are derived, and the launches that are tried to find them.
_MOST_VARIANTS = 256
_MOST_TRIES = 16384


class Triton(OtherJit):
    name = package = "triton"
    variable = "TRITON_CACHE_DIR"
    must_be_named = True  # Inductor sets the variable to a folder of its own

    def default(self, variables: Mapping[str, str]) -> str:
        return f"{variables.get('TRITON_HOME') or '~'}/.triton/cache"

    def is_sealed(self, name: str) -> bool:
        return super().is_sealed(name) and not name.startswith(_GROUP)

    def pointers_to(self, folder: Path) -> dict[Path, object]:
        # A kernel's group file lists its other files by their whole paths.
        files = sorted(folder.iterdir())
        return {
            folder / f"{_GROUP}{cubin.stem}.json": {
                "child_paths": {f.name: str(f) for f in files if f.stem == cubin.stem}
            }
            for cubin in files
            if cubin.suffix == ".cubin"
        }

    def stubs(self, builds: Builds) -> list[Stub]:
        requests = _Requests(builds)
        return [
            Stub(f"{_DRIVER}:CudaUtils", requests.driver_library, "it would compile a library to ask the driver"),
            Stub("triton.runtime.jit:JITFunction.run", requests.launch, NEVER_RUNS),
            Stub("triton.runtime.autotuner:Autotuner.run", requests.candidates, "it would time kernels that never run"),
        ]


def _properties(device: int) -> dict[str, int]:
    gpu = sys.modules["torch"].cuda.get_device_properties(device)
    sizes = {"max_shared_mem": gpu.shared_memory_per_block_optin, "max_num_regs": 1 << 16, "warpSize": 32}
    return {**sizes, "multiprocessor_count": gpu.multi_processor_count}


class _Requests:
    def __init__(self, builds: Builds) -> None:
        self._builds, self._tuning, self._deriving = builds, False, False
        self._sites, self._asked = CallSites(), 0
        self._prepare = cache(self._first_request)

    def driver_library(self, original: Any) -> Any:
        self._driver_library = original
        return lambda: SimpleNamespace(get_device_properties=_properties)

    def launch(self, run: Any) -> Any:
        self._run = run

        def request(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Nothing:
            if self._builds.takes("triton"):
                with self._builds.asking("triton"):
                    self._prepare()
                    function._do_compile = partial(self._missed, function)
                    variant = run(function, *args, grid=grid, warmup=True, **kwargs)
                    if not warmup and len(args) <= len(function.arg_names):
                        arguments = dict(zip(function.arg_names, args, strict=False)) | kwargs
                        self._sites.note(self._builds, function, arguments, grid, variant)
            return Nothing()

        return request

    def _derive(self, limits: Sequence[int]) -> None:
        """Ask for the variants that other batches would."""
        self._deriving = True
        for function, launches in self._sites.other_launches(limits):
            most = self._asked + _MOST_VARIANTS
            for arguments in islice(launches, _MOST_TRIES):
                if self._asked == most:
                    break
                self._run(function, grid=None, warmup=True, **arguments)

    def candidates(self, run: Any) -> Any:
        """Wrap the autotuner so that it bakes every candidate and chooses none.

        The server compiles all to time them.
        """

        def request(tuner: Any, *args: Any, **kwargs: Any) -> Nothing:
            if self._builds.takes("triton"):
                with self._builds.asking("triton"):
                    tuner.nargs, self._tuning = dict(zip(tuner.arg_names, args, strict=False)), len(tuner.configs) > 1
                    for config in tuner.prune_configs(kwargs) if self._tuning else tuner.configs:
                        if config.pre_hook:
                            config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
                        tuner.fn.run(*args, **kwargs, **config.all_kwargs())
                    if self._tuning:
                        self._builds.leave("triton", f"timing the candidates of {tuner.base_fn.__name__}")
                self._tuning = False
            return Nothing()

        return request

    def _first_request(self) -> None:
        triton = sys.modules["triton"]
        self._builds.check_cache("triton", triton.knobs.cache.dir)
        triton.runtime.cache.triton_key()  # a second of hashing, which the forks inherit
        _driver_folders()
        self._builds.later("triton", "cuda_utils", partial(_build, self._driver_libraries))
        self._builds.after_traffic("triton", self._derive)

    def _missed(self, function: Any, key: Any, signature: Any, device: int, *rest: Any) -> Nothing:
        optional, derived = self._tuning, self._deriving
        self._asked += 1

        def compile_it() -> None:
            try:
                kernel = type(function)._do_compile(function, key, signature, device, *rest)
            except Exception as error:
                # A derived variant may be one that no batch leads to.
                if derived or (optional and type(error).__name__ in _UNFIT):
                    return
                raise
            build_launcher(kernel)

        self._builds.later("triton", function.__name__, partial(_build, compile_it))
        function.device_caches[device][0][key] = Nothing()
        return Nothing()

    def _driver_libraries(self) -> None:
        driver: Any = sys.modules[_DRIVER]
        driver.CudaUtils = self._driver_library  # it refers to itself by name
        for folders in _driver_folders():
            _link_against(folders)
            driver.CudaUtils()


def _build(work: Callable[[], None]) -> list[str]:
    used = note_folders()
    work()
    return list(filter(is_built, used))


def note_folders() -> list[str]:
    """In a build: a list that gets the folder of each kernel or library that Triton compiles or finds from now on."""
    triton, used = importlib.import_module("triton"), []

    class Noting(triton.runtime.cache.FileCacheManager):  # type: ignore[name-defined,misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            used.append(self.cache_dir)

    triton.knobs.cache.manager_class = Noting
    _link_against(_driver_folders()[0])
    return used


def is_built(folder: str) -> bool:
    """False for an unfit candidate, which leaves only its first stages."""
    return any(name.endswith((".cubin", ".so")) for name in os.listdir(folder))


def build_launcher(kernel: Any) -> None:
    if hasattr(driver := sys.modules[_DRIVER], "make_launcher"):  # later releases have one for all kernels
        driver.CudaLauncher(kernel.src, kernel.metadata)


@cache
def _driver_folders() -> list[list[str]]:
    """Each list of folders in which a server's Triton may find the driver."""
    try:
        return [importlib.import_module(_DRIVER).libcuda_dirs()]
    except (AssertionError, OSError):
        return [[folder.format(platform.machine())] for folder in _DRIVER_FOLDERS]


def _link_against(folders: list[str]) -> None:
    """Have Triton link to libcuda in `folders`. If they hold none, the linker goes on to the dry device's."""
    driver: Any = sys.modules[_DRIVER]
    driver.libcuda_dirs = lambda: folders
    driver.library_dirs.cache_clear()
