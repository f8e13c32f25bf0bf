"""A quantized layer of Humming's, from its weights to one GEMM. Usage: humming_layer bake|serve FOLDER

`bake` publishes into FOLDER/home. `serve` prints the kernels' files that a server takes, for this layer and another,
and what its hooks told the monitor.
"""

import fcntl
import json
import os
import sys
from pathlib import Path

import torch

from dgprecompile.host.processes import ChildProcesses
from dgprecompile.jits.humming import Humming
from dgprecompile.launch.plugins import register_vllm
from dgprecompile.monitor import compiles, hooks, journal
from tests.programs.other_jits import MODE, bake

# One tile, since each that Humming would choose for some M takes seconds to compile.
TILE = {"block_shape": (16, 128, 64), "warp_shape": (16, 32, 64), "num_stages": 3}


def multiply():
    from humming.layer import HummingLayer

    layer = HummingLayer(shape_n=256, shape_k=256, weight_config={"dtype": "uint4", "group_size": 128}).cuda()
    layer.transform()
    output = layer(torch.empty(3, 256, dtype=torch.bfloat16, device="cuda"), tuning_config=TILE)
    assert (output.shape, output.dtype) == ((3, 256), torch.bfloat16)
    torch.cuda.synchronize()


def files():
    from humming.jit.runtime import KernelRuntime

    return sorted(kernel.kernel_filename for kernel in KernelRuntime._instances.values())


def serve():
    folder = Path(sys.argv[2])
    os.environ |= {journal.VARIABLE: str(folder / "journal"), journal.SIDECAR: str(folder / "sidecar")}
    for name in ("journal", "sidecar"):
        (folder / name).write_text("\n")
    fcntl.flock(os.open(folder / "sidecar", os.O_RDONLY), fcntl.LOCK_EX)  # as a sidecar does while it runs
    compiles.server.roots = {"humming": Humming().root_here()}
    hooks.install()
    register_vllm()
    from humming.kernel.unpack_weight import UnpackWeightKernel

    multiply()
    return {"baked": files(), "other": UnpackWeightKernel(num_bits=3).kernel_filename, "said": journal.Reader().new()}


del os.environ["LD_PRELOAD"]  # not for the compilers
with ChildProcesses() as children:
    print(json.dumps(bake(children, multiply)["humming"] if MODE == "bake" else serve()))
