"""Fills the caches that FlashAttention 4 and SGLang have for CuTe DSL kernels, so that a server does not even trace.

Both can keep a kernel on disk as an object file, under a key of their own. Some of FlashAttention's keys leave out the
GPU, and its folder is in /tmp. So the files are kept in CuTe DSL's folder, under their key and all that it lacks.
"""

import io
import logging
import os
import pickle
import re
import sys
from collections.abc import Callable
from functools import cached_property, partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from dgprecompile.core.fingerprint import digest
from dgprecompile.core.imports import AfterImport
from dgprecompile.host.library import package_folder
from dgprecompile.jits import cute_code
from dgprecompile.jits.sources import checksum, is_whole

log = logging.getLogger(__name__)

FORMAT = 1
OBJECT, FUNCTION = "kernel.o", "func"

# Each has a copy of FlashAttention's `get_jit_cache`.
_MODULES = (
    "flash_attn.cute.cache_utils",
    "sglang.jit_kernel.flash_attn.cute.cache_utils",
    "sglang.kernels.jit.cute_aot_cache",
    "vllm.third_party.tml_fa4.cache_utils",
    "vllm.vllm_flash_attn.cute.cache_utils",
)
_VARIABLE = re.compile(r"(CUTE_DSL|FLASH_ATTENTION|FA)_(?!.*(CACHE|_DIR|LIBS))")


class Kernels(dict[Any, Any]):
    """The dictionary inside such a cache. `place` gives the folder for one of its keys."""

    def __init__(self, root: Path, module: ModuleType, name: str | None, sources: list[Path]) -> None:
        self._root, self._module, self._name, self._sources = root, module, name, sources

    @cached_property
    def _common(self) -> str:
        """What all its kernels depend on. It is found at the first look-up, since an import must not start CUDA."""
        files = [
            (str(file.relative_to(path)), checksum(file))
            for path in self._sources
            for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])
        ]
        quack, gpu = package_folder("quack"), sys.modules["torch"].cuda.get_device_properties()
        packages = [cute_code.compiler(), sys.modules["tvm_ffi"].__version__, quack and checksum(quack / "__init__.py")]
        variables = {name: value for name, value in os.environ.items() if _VARIABLE.match(name)}
        device = [gpu.major, gpu.minor, gpu.multi_processor_count]
        return digest([FORMAT, self._module.__name__, self._name, files, packages, sorted(variables.items()), device])

    def place(self, key: Any) -> Path:
        pickler = pickle.Pickler(stream := io.BytesIO(), 5)
        pickler.fast = True  # or the bytes would depend on which equal values are one object
        pickler.dump(getattr(self._module, "_normalize_disk_key", lambda same: same)(key))
        return self._root / f"object-{digest([self._common, stream.getvalue().hex()])[:40]}"


class Baked(Kernels):
    """In a server: it has each kernel that was baked."""

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(key) or self._load(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401  # this is that method

    def __missing__(self, key: Any) -> Any:
        if not self._load(key):
            raise KeyError(key)
        return self[key]

    def _load(self, key: Any) -> bool:
        try:
            if is_whole(file := self.place(key) / OBJECT):
                if load := getattr(self._module, "_load_object", None):
                    self[key] = load(file, FUNCTION, True)
                else:
                    loaded = sys.modules["cutlass.cute"].runtime.load_module(str(file), enable_tvm_ffi=True)
                    self[key] = getattr(loaded, FUNCTION)
        except Exception as error:
            log.warning("CuTe DSL traces a kernel of %s, since the baked one does not load: %s", self._name, error)
        return super().__contains__(key)


def replace_dictionaries(make: Callable[[ModuleType, str | None, list[Path]], Kernels]) -> None:
    """Give each such cache that is made from now on one of our dictionaries."""
    AfterImport(_MODULES, partial(_patch, make))


def _patch(make: Callable[[ModuleType, str | None, list[Path]], Kernels], module: Any) -> None:
    if not (get_jit_cache := getattr(module, "get_jit_cache", None)):
        return

    @wraps(get_jit_cache)
    def filled(name: str | None = None, **options: Any) -> Any:
        found, own = get_jit_cache(name, **options), Path(module.__file__)
        sources = [own, *map(Path, options["source_paths"])] if "source_paths" in options else [own.parent]
        # Without TVM-FFI, a loaded kernel takes its arguments in another way.
        if options.get("enable_tvm_ffi", True) and getattr(found, "cache", None) == {}:
            found.cache = make(module, name, sources)
        return found

    module.get_jit_cache = filled
