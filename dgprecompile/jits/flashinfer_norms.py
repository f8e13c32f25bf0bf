"""Keeps FlashInfer's RMSNorm and LayerNorm kernels on disk. They are in CuTe DSL, and it compiles them at each start.

Each comes from a function of plain values, such as a width and a type. So those values and the sources make a key,
under which the kernel goes into the cache that FlashInfer has for its other CuTe DSL kernels.
"""

import importlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from dgprecompile.core.fingerprint import digest
from dgprecompile.core.imports import AfterImport
from dgprecompile.host.library import package_folder
from dgprecompile.jits.sources import checksum

PREFIX = "dgprecompile_norm_"

_MODULES = [f"flashinfer.norm.kernels.{name}" for name in ("rmsnorm", "fused_add_rmsnorm", "layernorm")]
_PLAIN = (bool, int, float, str, type(None))


def _sources(package: Path) -> str:
    files = [*package.glob("norm/**/*.py"), package / "cute_dsl" / "utils.py"]
    return digest(sorted((str(file.relative_to(package)), checksum(file)) for file in files))[:16]


def why_stale(folder: Path) -> str | None:
    package = package_folder("flashinfer")
    return "it was built from other sources" if package and _sources(package) not in folder.name else None


def keep(fetch: Callable[[Any], Any]) -> None:
    """Give each such kernel a `JitSpec`. `fetch` turns that into the kernel, or into None to compile it as usual."""
    package = package_folder("flashinfer")
    if package and (package / "jit" / "cute_dsl_core.py").exists():
        AfterImport(_MODULES, partial(_patch, fetch, package))


def load_baked(spec: Any) -> Any:
    with suppress(Exception):  # a later release may have changed its specs
        return spec.try_load()


def _patch(fetch: Callable[[Any], Any], package: Path, module: ModuleType) -> None:
    for name, function in list(vars(module).items()):
        if name.startswith("_get_compiled_") and hasattr(function, "cache_info"):
            setattr(module, name, _kept(fetch, package, function))


def _kept(fetch: Callable[[Any], Any], package: Path, compile_kernel: Any) -> Any:
    @cache
    @wraps(compile_kernel)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        import inspect

        spec, usual = None, partial(compile_kernel, *args, **kwargs)
        with suppress(Exception):  # it is then compiled as usual, which a rehearsal reports
            (given := inspect.signature(compile_kernel).bind(*args, **kwargs)).apply_defaults()
            if all(isinstance(value, _PLAIN) for value in given.arguments.values()):
                sources, key = _sources(package), digest([compile_kernel.__name__, given.arguments])[:16]
                specs = importlib.import_module("flashinfer.jit.cute_dsl_core")
                spec = specs.JitSpecCuteDsl(f"{PREFIX}{sources}_{key}", "kernel", usual, sources)
        found = spec and fetch(spec)
        return usual() if found is None else found

    return kernel
