"""Asks for SGLang's top-k module, which is built for the GPU's occupancy. Usage: occupancy bake FOLDER"""

import json
import os

import sglang.srt.environ  # noqa: F401  # it may move the caches

from dgprecompile.host.processes import ChildProcesses
from tests.programs.other_jits import bake


def ask():
    from sglang.kernels.ops.attention.dsv4.topk import _jit_topk_v2_module

    _jit_topk_v2_module()


del os.environ["LD_PRELOAD"]  # not for the compilers
with ChildProcesses() as children:
    print(json.dumps(bake(children, ask)["sglang"]))
