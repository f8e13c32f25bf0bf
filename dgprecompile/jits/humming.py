"""Humming's GEMMs for quantized weights, which it compiles with NVRTC in a helper program.

Its own key holds the paths and times of its headers, so it misses after a copy or a new install. The bake keeps each
kernel under a key of their contents, and the plugin leads Humming there.
"""

import logging
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from dgprecompile.core.fingerprint import NVCC_FLAGS, digest
from dgprecompile.core.imports import AfterImport
from dgprecompile.core.stubs import Nothing, Stub, returning
from dgprecompile.host.library import package_folder
from dgprecompile.jits.protocol import NEVER_RUNS, Builds, OtherJit
from dgprecompile.jits.sources import checksum, is_whole, write

log = logging.getLogger(__name__)

FORMAT = 1
_CUBIN = "kernel.cubin"
_RUNTIME = "humming.jit.runtime:KernelRuntime"


class Humming(OtherJit):
    name = package = "humming"
    variable, below = "HUMMING_CACHE_DIR", "baked"

    def default(self, variables: Mapping[str, str]) -> str:
        return "~/.humming/cache"

    def why_missed(self, folder: Path) -> str | None:
        package = package_folder(self.package)
        return "it was built from other headers" if package and folder.parent.name != _sources(package) else None

    def needs_plugin(self, folder: Path) -> bool:
        return True

    def patch_server(self) -> None:
        def patch(module: Any) -> None:
            with suppress(AttributeError):  # a later release compiles as usual
                module.Compiler.compile = _baked_first(self.root_here(), None, module.Compiler.compile)

        AfterImport(["humming.jit.compiler"], patch)

    def stubs(self, builds: Builds) -> list[Stub]:
        if not (package := package_folder(self.package)):
            return []
        os.environ["HUMMING_DISABLE_PARALLEL_BUILD"] = "1"  # or its import may start another Python
        requests = _Requests(builds, self.root_here(), has_helpers=(package / "_native").is_dir())
        keeping = partial(_baked_first, self.root_here(), requests.kept.append)
        return [
            Stub("humming.jit.compiler:Compiler.compile", keeping, "its kernels are kept under another key"),
            Stub(f"{_RUNTIME}.prepare", requests.kernel, NEVER_RUNS),
            Stub(f"{_RUNTIME}.load_cubin", returning(Nothing()), NEVER_RUNS),
            Stub("humming.ops.utils:init_humming_launcher", requests.launcher, "it would open each kernel's file"),
            Stub("cuda.bindings.driver:cuLaunchKernelEx", _unless_nothing, "Humming launches some kernels itself"),
        ]


@cache
def _sources(package: Path) -> str:
    files = sorted([*package.glob("include/**/*.*"), *package.glob("csrc/patch_cubin.cpp"), *package.glob("jit/*.py")])
    return digest([(str(file.relative_to(package)), checksum(file)) for file in files])[:16]


def place(
    root: Path, compiler: Any, code: str, sm_version: str, kernel_expr: str, disable_fast_math: bool, **rest: Any
) -> Path:
    """Where a kernel's file is kept, for the arguments of `Compiler.compile`."""
    flags = [flag for flag in compiler.get_flags(sm_version, disable_fast_math) if not flag.startswith("-I")]
    variables = list(map(os.environ.get, ("HUMMING_DISABLE_PATCH_CUBIN", *NVCC_FLAGS)))
    patcher = {name: getattr(value, "__qualname__", repr(value)) for name, value in rest.items()}
    key = digest([FORMAT, compiler.signature(), flags, variables, patcher, kernel_expr, code])
    return root / _sources(Path(sys.modules["humming"].__path__[0])) / key[:32] / _CUBIN


def _baked_first(root: Path, on_kept: Callable[[Path], None] | None, compile_code: Any) -> Any:
    """Wrap `Compiler.compile` so that it takes a baked kernel. With `on_kept`, it adds the rest and names each one."""

    def compiled(compiler: Any, *args: Any, **kwargs: Any) -> Any:
        usual = partial(compile_code.__func__, compiler, *args, **kwargs)
        try:
            file = place(root, compiler, *args, **kwargs)
        except Exception as error:
            if on_kept:
                raise
            log.warning("Humming compiles a kernel, since the baked ones cannot be looked up: %s", error)
            return usual()
        if not is_whole(file):
            if not on_kept:
                return usual()
            write(file, partial(shutil.copyfile, usual()))
        if on_kept:
            on_kept(file.parent)
        return str(file)

    return classmethod(compiled)


def _unless_nothing(launch: Any) -> Any:
    return lambda config, function, *rest: (0,) if isinstance(function, Nothing) else launch(config, function, *rest)


class _Requests:
    """`has_helpers` is whether this release brings its launcher and its helper program built."""

    def __init__(self, builds: Builds, root: Path, has_helpers: bool) -> None:
        self._builds, self._root, self._has_helpers = builds, root, has_helpers
        self._kernels: list[Any] = []  # by their ids
        self.kept: list[Path] = []

    def kernel(self, prepare: Any) -> Any:
        def build(kernel: Any) -> list[Path]:
            self.kept.clear()
            prepare(kernel)
            return self.kept

        def request(kernel: Any) -> None:
            number, nothing = len(self._kernels), Nothing()
            self._kernels.append(kernel)
            vars(kernel).update(kernel_id=number, kernel_filename=str(number), kernel_name=kernel.name)
            vars(kernel).update(cubin_loaded=True, func=nothing, kernel=nothing)
            if self._builds.takes(Humming.name):
                with self._builds.asking(Humming.name):
                    self._builds.check_cache(Humming.name, self._root)
                    self._builds.later(Humming.name, kernel.name, partial(build, kernel))
                    if not self._has_helpers:
                        self._builds.leave(Humming.name, "its launcher, which releases before 0.1.12 compile")
                    if os.environ.get("DGPRECOMPILE_DRY_IS_EXACT") != "1":
                        self._builds.leave(
                            Humming.name, "the tiles that go by this GPU's L2 and clocks, not known here"
                        )

        return request

    def launcher(self, original: Any) -> Any:
        operators = sys.modules["torch"].ops.humming
        operators.register_kernel = operators.register_process_input_kernel = self._register
        operators.launch_process_input = Nothing()
        operators.launch_kernel = launch = partial(self._gemm)
        vars(launch).update(default=launch, out=launch)
        return Nothing()

    def _register(self, filename: str) -> tuple[int, str]:
        return int(filename), self._kernels[int(filename)].name

    def _gemm(self, configs: Any, inputs: Any, *rest: Any) -> Any:
        if (outputs := rest[-8] if self._has_helpers else rest[1]) is not None:
            return outputs
        kernel, top_k = self._kernels[int(configs[min(2, len(configs) - 1)])], rest[-2]
        rows = len(inputs) * (top_k if str(kernel.gemm_type).lower().endswith("indexed") else 1)
        dtype = sys.modules["humming.dtypes"].torch_dtype_map[kernel.c_dtype]
        return inputs.new_empty(rows, kernel.shape_n - kernel.pad_shape_n, dtype=dtype)
