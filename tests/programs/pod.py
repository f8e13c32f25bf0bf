"""A server with SGLang's flags that asks each JIT for one small kernel. Usage: pod --model-path MODEL FLAG...

POD_ASKS lists what it asks for, with `ready` at the end of its start. It prints what it was refused, what it timed,
and its metrics.
"""

import importlib
import json
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from dgprecompile.cache.learned import LEARNED
from dgprecompile.engines import ENGINES
from dgprecompile.launch.launcher import Launcher
from dgprecompile.launch.plugins import register_sglang
from dgprecompile.monitor import metric
from dgprecompile.pipeline.folders import open_cache
from tests.programs.tiny_kernels import cute_kernel, tilelang_filler

SOURCES, timed = Path(sys.argv[2]).parent, []


def triton_kernel():
    global tl  # Triton looks names up in the module
    import triton
    import triton.language as tl

    @triton.jit
    def fill(out, n, block: tl.constexpr):
        tl.store(out + tl.arange(0, block), n)

    utils = triton.runtime.driver.active.utils  # the dry device does not say how many threads a kernel may have
    utils.load_binary = lambda *args, load=utils.load_binary: (*load(*args)[:-1], 1024)
    return triton, fill, torch.empty(64, device="cuda")


def ask_triton():
    _, fill, out = triton_kernel()
    fill[(1,)](out, 7, 16)


def ask_new():
    _, fill, out = triton_kernel()
    fill[(1,)](out, 7, 4)


def ask_other_flags():
    _, fill, out = triton_kernel()
    os.environ["NVCC_APPEND_FLAGS"] = "-O0"
    fill[(1,)](out, 7, 8)
    del os.environ["NVCC_APPEND_FLAGS"]


def ask_tuning():
    """Each library's own cache of choices. The dry device has no clock, so the second candidate is said to win."""
    from torch._inductor.runtime.autotune_cache import AutotuneCache

    def bench(run, **options):
        run()
        timed.append("triton")
        return [1 / len(timed)] * 3

    triton, fill, out = triton_kernel()
    configs = [triton.Config({"block": size}) for size in (32, 64)]
    (tuner := triton.autotune(configs, ["n"], do_bench=bench)(fill))[(1,)](out, 7)
    assert tuner.best_config is configs[1]

    inductor = AutotuneCache.create({}, f"{os.environ['TMPDIR']}/kernels/c123.py", "the candidates")
    if inductor.read_best({}, configs) is not configs[1]:
        timed.append("torch_compile")
        inductor.save(configs[1], 10**6)

    if find_spec("flashinfer.autotune_cache"):
        from flashinfer.autotune_cache import ManagedAutotuneCache

        flashinfer = ManagedAutotuneCache({"gpu": "any"}, Path(os.environ["TMPDIR"], "managed"))
        if (found := flashinfer.lookup("gemm")) is None or found[1] != 3:
            timed.append("flashinfer")
            flashinfer.publish("gemm", "Runner", 3)


def ask_deep_gemm():
    os.environ["DG_JIT_CACHE_DIR"] = open_cache(None, "sglang").setting
    importlib.import_module("deep_gemm").get_mn_major_tma_aligned_tensor(torch.empty(8, 6, device="cuda"))


def ask_sglang():
    is_recent = find_spec("sglang.kernels.jit") is not None
    utils = importlib.import_module("sglang.kernels.jit.utils" if is_recent else "sglang.jit_kernel.utils")
    assert (
        utils.load_jit("tiny", cpp_files=[str(SOURCES / "tiny.h")], cpp_wrappers=[("answer", "answer")]).answer() == 42
    )


def ask_flashinfer():
    from flashinfer.jit import gen_jit_spec

    gen_jit_spec("tiny", [SOURCES / "tiny.cu"]).build_and_load()


def ask_cute_dsl():
    assert callable(cute_kernel())


def ask_tilelang():
    tilelang_filler()(32)


def ask_torch_compile():
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    from tests.programs.dry_inductor import without_launches

    def doubled(x):
        return x * 2

    def bench(tuner, launcher, *args, **kwargs):
        timed.append("a graph's kernel")
        return 1 / len(timed)

    def launch(tuner, *args, **kwargs):
        tuner.precompile() if not tuner.launchers else None
        _, second = tuner.launchers
        tuner.autotune_to_one_config(*args)
        assert tuner.launchers == [second]

    without_launches()
    CachingAutotuner.bench, CachingAutotuner.run = bench, launch
    torch.compile(doubled, options={"autotune_local_cache": False})(torch.empty(2**20, device="cuda"))


def ask_descent():
    """Inductor's own search, on a clock by which the best block is none of its first candidates."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    from tests.programs.dry_inductor import without_launches

    def bench(tuner, launcher, *args, **kwargs):
        timed.extend(["descent"] * ("descent" not in timed))
        return 1 + abs(launcher.config.kwargs["XBLOCK"] - 256) + abs(launcher.config.num_warps - 4)

    def launch(tuner, *args, **kwargs):
        tuner.precompile() if not tuner.launchers else None
        tuner.autotune_to_one_config(*args) if len(tuner.launchers) > 1 else None
        [launcher] = tuner.launchers
        if not getattr(launcher.config, "found_by_coordesc", False):
            launcher = tuner.coordinate_descent_tuning(launcher, *args)
        timed.append(launcher.config.kwargs["XBLOCK"])

    without_launches()
    CachingAutotuner.bench, CachingAutotuner.run = bench, launch
    torch.compile(lambda x: x * 3, options={"coordinate_descent_tuning": True})(torch.empty(2**20, device="cuda"))


def ask_linger():
    """Stay until the sidecar has recorded all this, and has uploaded it if it may."""
    since, store = time.time(), Path(os.environ["DGPRECOMPILE_REMOTE"], "v2", "learned")

    def is_kept(record):
        is_uploaded = os.environ.get("DGPRECOMPILE_REMOTE_READ_ONLY") or any(store.glob(f"*{record.stem[-8:]}"))
        return is_uploaded and record.exists() and record.stat().st_mtime > since

    while not any(map(is_kept, open_cache(None, "sglang").folder_of(LEARNED).glob("*.json"))):
        assert time.time() < since + 120
        time.sleep(0.05)


def main():
    from prometheus_client import CollectorRegistry, generate_latest

    launcher, refused = Launcher(ENGINES["sglang"]), []
    with launcher.loading():
        pass
    for name in os.environ["POD_ASKS"].split():
        try:
            launcher.serving(None) if name == "ready" else globals()[f"ask_{name}"]()
        except Exception as error:
            if not os.environ.get("DGPRECOMPILE_REFUSED"):
                raise
            refused.append([name, "refused to compile" in str(error)])
    time.sleep(0.5)  # the relay looks five times a second
    metric.add_to(registry := CollectorRegistry())
    print(json.dumps({"refused": refused, "timed": timed, "metrics": generate_latest(registry).decode()}))


del os.environ["LD_PRELOAD"]  # not for the compilers
os.environ["TRITON_SET_BY_AN_IMPORT"] = "1"  # a bake in CI never saw it
import sglang.srt.environ  # noqa: E402, F401  # it may move the other JITs' caches
import torch  # noqa: E402

register_sglang()
main()
