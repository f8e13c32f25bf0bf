"""FlashInfer's norms, which are in CuTe DSL. Usage: cute_norms bake|launch FOLDER

`bake` runs on the dry device. `launch` may compile nothing, and prints each norm's largest error on a real GPU.
"""

import json
import os

import sglang.srt.environ  # noqa: F401  # it may move the caches
import torch
from torch.nn.functional import layer_norm, rms_norm

from dgprecompile.host.processes import ChildProcesses
from dgprecompile.launch.plugins import register_sglang
from tests.programs.other_jits import MODE, bake, only_baked_passes


def norms():
    """What FlashInfer gives and what torch does, by norm and by the size of a row."""
    from flashinfer import norm

    results = {}
    for shape in ((7, 5120), (33, 4, 128)):
        x, size = torch.randn(shape, device="cuda").bfloat16(), shape[-1:]
        weight = torch.rand(size, device="cuda").bfloat16()
        results[f"rms {size}"] = norm.rmsnorm(x, weight), rms_norm(x, size, weight, 1e-6)
        results[f"gemma {size}"] = norm.gemma_rmsnorm(x, weight), rms_norm(x, size, weight + 1, 1e-6)
        if len(shape) == 2:
            fused, scale = x.clone(), weight.float()
            norm.fused_add_rmsnorm(fused, x.flip(0).contiguous(), weight)
            results["fused"] = fused, rms_norm(x + x.flip(0), size, weight, 1e-6)
            results["layer"] = norm.layernorm(x, scale, scale), layer_norm(x.float(), size, scale, scale, 1e-6)
    return results


if MODE == "bake":
    del os.environ["LD_PRELOAD"]  # not for the compilers
    with ChildProcesses() as children:
        print(json.dumps(bake(children, norms)))
else:
    register_sglang()
    with only_baked_passes():
        print(json.dumps({name: (own.float() - right).abs().max().item() for name, (own, right) in norms().items()}))
