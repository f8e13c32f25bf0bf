"""Calls some compiled functions on the dry device. Usage: functions bake|serve DEVICE

`bake` is a rehearsal for that many GPUs, and prints what it made and left. `serve` is a server on the GPU of that
index, with the real torch.compile, and prints what it had to compile.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import torch

from dgprecompile.cache.artifacts import Artifact, files_in
from dgprecompile.cache.local import Cache
from dgprecompile.cache.roots import roots_for
from dgprecompile.cache.writer import Writer
from dgprecompile.core.stubs import Nothing
from dgprecompile.engines import ENGINES
from dgprecompile.host.slots import Slots
from dgprecompile.jits import OTHER_JITS
from dgprecompile.jits.protocol import Graphs
from dgprecompile.jits.sglang_jit import _Module
from dgprecompile.rehearsal.building import BuildTracker
from dgprecompile.rehearsal.stage.builds import Forks
from dgprecompile.rehearsal.stage.patching import Patches
from tests.programs.dry_inductor import without_launches


def total(x, out, scale):
    torch.sum(x, dim=1, out=out)
    out.mul_(scale)


def product(x):
    return x @ x


def around_a_product(x, weight):
    x = x + 1
    torch._dynamo.graph_break()
    x = x @ weight
    torch._dynamo.graph_break()
    return x * 3


def as_sglang(device):
    """Its --enable-torch-compile makes several graphs of a model, and tunes by coordinate descent."""
    x, weight = torch.empty(4, 512, device=device), torch.empty(512, 512, device=device)
    torch.compile(around_a_product, mode="max-autotune-no-cudagraphs", dynamic=False)(x, weight)


def apart(x, y):
    return x + 1, y * 2


def stubbed(x):
    return x + Nothing.__call__(1)


def around_a_module(x, module):
    x = x + 1
    module.fill(x)
    return x.cos()


def start_up(device, rows):
    compiled = torch.compile(total)
    for count in rows:
        compiled(torch.empty(count, 4, 64, device=device), torch.empty(count, 64, device=device), 2.5)


def scaled(logits, penalties):
    logits[:] = logits * penalties


def traffic(device, rows):
    compiled, buffer = torch.compile(scaled, dynamic=True), torch.empty(64, 1000, device=device)
    for count in rows:
        compiled(buffer[:count], torch.empty(count, 1000, device=device))


def bake(devices):
    from dgprecompile.rehearsal.stage import values

    folder = Path(tempfile.mkdtemp())
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    real, own = (roots_for(ENGINES["sglang"], {"HOME": str(home)}) for home in (Path.home(), folder))
    os.environ["TRITON_CACHE_DIR"] = str(own["triton"])
    made = []
    tracker = BuildTracker(own, Slots(str(folder / "slots"), 2, 1 << 34), lambda *artifact: made.append(artifact))
    with (folder / "events").open("a+", buffering=1) as events:
        settings = {**tracker.settings, "graphs": Graphs(None, devices, 1e9, "AUTOTUNE=0")}
        builds = Forks(settings, lambda **event: events.write(json.dumps(event) + "\n"))
        Patches(print).add(stub for name in ("triton", "torch_compile") for stub in OTHER_JITS[name].stubs(builds))
        values.compute_small_tensors()
        builds.lifts.append(values.lifted)
        start_up("cuda", [32, 24, 16, 8])
        as_sglang("cuda")
        torch.compile(around_a_module)(torch.empty(8, device="cuda"), _Module(sys.exit))
        builds.batch, square = "traffic", torch.empty(512, 512, device="cuda")
        start_up("cuda", [3])
        traffic("cuda", [17, 16, 1])
        torch.compile(product, options={"max_autotune": True})(square[:16, :16])
        torch.compile(apart, options={"combo_kernels": True, "benchmark_combo_kernel": True})(square, square[0])
        torch.compile(stubbed)(square)
        builds.finish()
        events.seek(0)
        for line in events:
            tracker.hear(json.loads(line))
    with Writer(Cache(Path.home() / "deep_gemm")) as writer:
        for jit, key in made:
            writer.publish(Artifact(jit, real[jit], key), files_in(jit, own[jit] / key))
    outcome = tracker.outcomes["torch_compile"]
    return {"left": outcome.not_covered, "failed": outcome.failed, "scratch": str(folder)}


def serve(device):
    from dgprecompile.launch.plugins import register_sglang

    register_sglang()
    Patches(print).add(OTHER_JITS["triton"].stubs(Forks(None, print)))
    without_launches()
    if int(os.environ["TORCHINDUCTOR_COMPILE_THREADS"]) > 1:  # as they are by the time of a server's traffic
        from torch._inductor.async_compile import AsyncCompile

        AsyncCompile.wait_pool_ready()
    before = set(Path.home().rglob("*.cubin"))
    with torch.cuda.device(device):
        start_up(f"cuda:{device}", [32, 24, 5])
        traffic(f"cuda:{device}", [1, 5])
    kernels = set(Path.home().rglob("*.cubin")) - before
    counted = torch._dynamo.utils.counters["inductor"]
    return {"hits": counted["fxgraph_cache_hit"], "misses": counted["fxgraph_cache_miss"], "kernels": len(kernels)}


del os.environ["LD_PRELOAD"]
print(json.dumps({"bake": bake, "serve": serve}[sys.argv[1]](int(sys.argv[2]))))
