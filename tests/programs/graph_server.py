"""Starts vLLM on the dry device with its real torch.compile, until its first run. Usage: graph_server MODEL FLAG...

Its flags are left as they are, and the plugin comes through vLLM's own loader. Last, it prints what vLLM counted.
"""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from dgprecompile.core import gpus
from dgprecompile.dry_device.engine import engine_environment
from dgprecompile.engines import find_stack
from dgprecompile.engines.vllm import compiling, rehearsal
from dgprecompile.host.processes import ChildProcesses, python_path
from dgprecompile.jits import OTHER_JITS
from dgprecompile.jits.protocol import SEAL
from dgprecompile.rehearsal.stage import peers
from dgprecompile.rehearsal.stage.builds import Forks
from dgprecompile.rehearsal.stage.patching import Patches
from tests.programs.dry_inductor import without_launches


def serve(words):
    rank, idle, number = rehearsal.Rank(), Forks(None, print), int(os.environ.get("SERVED_RANK", 0))
    idle.building = "torch_compile"  # so that FlashInfer's all-reduce has a workspace
    jit_stubs = [stub for jit in OTHER_JITS.values() for stub in jit.stubs(idle)]
    Patches(print).add([*rank.stubs(idle, False), *peers.STUBS, *jit_stubs])
    os.environ["VLLM_NCCL_SO_PATH"] = "libcuda.so.1"  # its whole path would change vLLM's own key at each start
    sys.orig_argv = ["vllm", "serve", *words[1:]]
    rank.import_engine(words)
    from torch._dynamo.utils import counters
    from vllm.compilation.counter import compilation_counter as counted
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    given = rank._parser.parse_args(words)
    vars(given).update(load_format="dummy", skip_tokenizer_init=True)
    vars(given).update(disable_custom_all_reduce=True, distributed_executor_backend="mp")
    rank._config = AsyncEngineArgs.from_cli_args(given).create_engine_config(UsageContext.OPENAI_API_SERVER)
    kernels = without_launches()
    with suppress(compiling.Compiled):
        rank._start_core(number, number, to_compile=True)
    counts = {"loaded": counted.num_aot_artifacts_loaded, "compiled": counted.num_aot_compiles}
    counts |= {"pieces": counted.num_inductor_compiles, "misses": counters["inductor"]["fxgraph_cache_miss"]}
    print(json.dumps({**counts, "kernels": len(kernels)}), flush=True)
    if os.environ.get("DGPRECOMPILE"):  # stay until the sidecar has sealed what was compiled
        deadline = time.monotonic() + 120
        while not all(file.with_name(SEAL).exists() for file in Path.home().rglob("baked/*/*/*/model")):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    os._exit(0)


if "DGPRECOMPILE_DRY_NAME" in os.environ:
    del os.environ["LD_PRELOAD"]
    serve(["--model", *sys.argv[1:]])
with ChildProcesses() as children:
    stack = find_stack("vllm", gpus.parse("h200"))
    variables = {**engine_environment(children, stack), "CUDA_HOME": stack.toolchain.home, "PYTHONPATH": python_path()}
    sys.exit(children.start([sys.executable, "-m", "tests.programs.graph_server", *sys.argv[1:]], variables).wait())
