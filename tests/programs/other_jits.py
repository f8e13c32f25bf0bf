"""A tiny request to each of the other JITs that is installed. Usage: other_jits bake|serve|vary FOLDER [PACKAGE...]

`bake` makes them under a rehearsal's stubs, and publishes into FOLDER/home. `serve` makes them as a server does, and
`vary` then asks for modules and kernels that differ from the baked ones.
"""

import json
import os
import sys
from contextlib import nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch

from dgprecompile.cache.local import Cache
from dgprecompile.cache.roots import roots_for
from dgprecompile.cache.writer import Writer
from dgprecompile.engines import ENGINES
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.host.toolchain import find_toolchain
from dgprecompile.jits import OTHER_JITS
from dgprecompile.jits.cuda_libraries import build_variables
from dgprecompile.pipeline.builders.rehearsed import Collector
from dgprecompile.pipeline.options import Options
from dgprecompile.rehearsal.stage.builds import Forks
from dgprecompile.rehearsal.stage.patching import Patches
from tests.programs.tiny_kernels import cute_kernel, tilelang_filler

MODE, FOLDER = sys.argv[1], Path(sys.argv[2])

WITH_LIBRARIES = """
#include <cublasLt.h>
#include <curand.h>
#include <nvrtc.h>
#include "tiny.cuh"
__global__ void tiny() {}
size_t versions(int *out) { return nvrtcVersion(out, out) + cublasLtGetVersion(); }
"""


def ask_triton():
    global tl  # Triton looks names up in the module
    import triton
    import triton.language as tl

    @triton.jit
    def fill(out, n, block: tl.constexpr):
        tl.store(out + tl.arange(0, block), n)

    if MODE != "bake":  # the dry device does not say how many threads a kernel may have
        utils = triton.runtime.driver.active.utils
        utils.load_binary = lambda *args, load=utils.load_binary: (*load(*args)[:-1], 1024)
    out, tuned = torch.empty(64, device="cuda"), [triton.Config({"block": size}) for size in (32, 64)]
    for n in (1, 7, 9):  # 1 is compiled in
        fill[(1,)](out, n, 16)
    triton.autotune(tuned, ["n"], do_bench=lambda run, **_: run() or [1, 1, 1])(fill)[(1,)](out, 7)


def ask_sglang():
    recent = "sglang.kernels.jit.utils"
    utils = __import__(
        recent if "jit" in OTHER_JITS["sglang"].default({}) else "sglang.jit_kernel.utils", fromlist=["*"]
    )
    module = utils.load_jit("tiny", cpp_files=[str(FOLDER / "tiny.h")], cpp_wrappers=[("answer", "answer")])
    assert module.answer() == 42, "a module whose answer is used is really loaded"


def ask_flashinfer(**flags):
    from flashinfer.jit import gen_jit_spec

    spec = gen_jit_spec("tiny", [FOLDER / "tiny.cu"], extra_ldflags=["-lnvrtc", "-lcublasLt"], **flags)
    spec.build_and_load()
    assert MODE == "bake" or str(spec.get_library_path().resolve()) in Path("/proc/self/maps").read_text()


def only_baked_passes():
    """Fails if CuTe DSL runs any pass."""
    from cutlass._mlir.passmanager import PassManager

    def parse(pipeline, parse=PassManager.parse):
        if pipeline != "builtin.module()":
            raise LookupError("it compiles")
        return parse(pipeline)

    return patch("cutlass._mlir.passmanager.PassManager", SimpleNamespace(parse=parse))


def ask_cutlass():
    """A kernel in each place that has them: no cache, SGLang's, and FlashInfer's. The dry device cannot launch one."""
    from flashinfer.jit.cute_dsl_core import build_and_load_cute_dsl_kernel
    from flashinfer.norm.kernels import rmsnorm
    from sglang.kernels.jit.cute_aot_cache import get_jit_cache

    with nullcontext() if MODE == "bake" else only_baked_passes():
        assert callable(rmsnorm._get_compiled_rmsnorm_kernel("bfloat16", 256, 0.0, False, 90))
        assert callable(cute_kernel())
    with nullcontext() if MODE == "bake" else patch("cutlass.cute.compile", side_effect=AssertionError("it traces")):
        kernels, key = get_jit_cache("tiny", source_paths=[FOLDER / "tiny.cuh"]), ("tiny", torch.float32)
        if key not in kernels:
            kernels[key] = cute_kernel()
        assert callable(kernels[key])
        assert callable(build_and_load_cute_dsl_kernel("tiny", "store", cute_kernel, [__file__]))


def cute_hits():
    """Which of these variations get baked code, though they must not."""
    from sglang.kernels.jit.cute_aot_cache import get_jit_cache

    def has_code(**changes):
        with only_baked_passes(), suppress(Exception):
            return bool(cute_kernel(**changes))

    def has_object(name="tiny", source="tiny.cuh", dtype=torch.float32, **variables):
        with patch.dict(os.environ, variables):
            return ("tiny", dtype) in get_jit_cache(name, cache_dir=None, source_paths=[FOLDER / source])

    found = {
        "constant": has_code(value=2),
        "option": has_code(options="--enable-tvm-ffi --opt-level 1"),
        "architecture": has_code(options="--enable-tvm-ffi --gpu-arch sm_100a"),
        "same code": has_code(),
        "cache": has_object(name="other"),
        "key": has_object(dtype=torch.float16),
        "its source": has_object(source="tiny.h"),
        "CuTe DSL's variable": has_object(CUTE_DSL_ARCH="sm_100a"),
        "same object": has_object(),
    }
    return [name for name, hit in found.items() if hit]


def ask_tilelang():
    filler = tilelang_filler()
    filler.compile(n=64)  # as vLLM warms up
    filler.func.parse_args(n=64)
    filler(32)
    assert len(filler.par_compile([{"n": 64}, (32,)], num_workers=1)) == 2


def ask():
    import sglang.srt.environ  # noqa: F401  # it may move the other JITs' caches

    for name, request in list(globals().items()):
        package = name.removeprefix("ask_")
        if package != name and package in (sys.argv[3:] or [package]) and find_spec(package):
            request()


def bake(children, ask=ask):
    os.environ.update(build_variables(children, find_toolchain(), os.environ))  # which a server does without
    (FOLDER / "tiny.h").write_text("inline int answer() { return 42; }\n")
    (FOLDER / "tiny.cuh").write_text("#pragma once\n")
    (FOLDER / "tiny.cu").write_text(WITH_LIBRARIES)
    roots = roots_for(ENGINES["sglang"], {"HOME": str(FOLDER / "home")})
    with Writer(Cache(FOLDER / "jit")) as writer, (children.folder / "events").open("ab", buffering=0) as events:
        collector = Collector(writer, "sglang", Path.home(), roots, Options(jobs=2))
        builds = Forks(collector.tracker.settings, lambda **event: events.write(json.dumps(event).encode() + b"\n"))
        Patches(print).add(stub for jit in OTHER_JITS.values() for stub in jit.stubs(builds))
        ask()
        builds.finish()
        for line in (children.folder / "events").read_text().splitlines():
            collector.tracker.hear(json.loads(line))
        collector.tracker.close()
    return {
        name: {**vars(outcome), "keys": sorted(outcome.keys), "new": sum(new.jit == name for new in collector.compiled)}
        for name, outcome in collector.tracker.outcomes.items()
    }


def flashinfer_hits(edited=None, variables=(), **flags):
    from flashinfer.jit.core import MissingJITCacheError

    if edited:
        (FOLDER / edited).write_text((text := (FOLDER / edited).read_text()) + "// patched\n")
    try:
        with patch.dict(os.environ, variables, FLASHINFER_DISABLE_JIT="1"):
            ask_flashinfer(**flags)
    except MissingJITCacheError:
        return False
    finally:
        if edited:
            (FOLDER / edited).write_text(text)
    return True


def serve():
    from sglang.srt.plugins import load_plugins

    load_plugins()
    ask()
    if MODE == "serve":
        return {name: value for name, value in os.environ.items() if "CACHE" in name}
    changes = {
        "source": {"edited": "tiny.cu"},
        "header": {"edited": "tiny.cuh"},
        "flag": {"extra_cuda_cflags": ["-DOTHER"]},
        "its variable": {"variables": {"FLASHINFER_EXTRA_CUDAFLAGS": "-DOTHER"}},
        "nvcc's variable": {"variables": {"NVCC_APPEND_FLAGS": "-Xptxas -O0"}},
        "gpu": {"variables": {"FLASHINFER_CUDA_ARCH_LIST": "10.0a"}},
        "threads": {"variables": {"FLASHINFER_NVCC_THREADS": "3"}},
        "nothing": {},
    }
    hits = [name for name, change in changes.items() if flashinfer_hits(**change)]
    return hits + (cute_hits() if find_spec("cutlass") else [])


if __name__ == "__main__":
    del os.environ["LD_PRELOAD"]  # not for the compilers
    with ChildProcesses() as children:
        print(json.dumps(bake(children) if MODE == "bake" else serve()))
