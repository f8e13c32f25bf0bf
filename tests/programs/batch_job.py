"""A batch job that starts its engine from Python, on the dry device. Usage: batch_job ENGINE MODEL KEYWORDS

The stubs stand outside `main`, so that they reach the processes that the engine spawns.
"""

import json
import os
import sys

from dgprecompile.engines import ENGINES
from dgprecompile.jits import OTHER_JITS
from dgprecompile.rehearsal.stage import peers
from dgprecompile.rehearsal.stage.builds import Forks
from dgprecompile.rehearsal.stage.patching import Patches

ENGINE, MODEL, KEYWORDS = sys.argv[1:]

rank, idle = ENGINES[ENGINE].part("rehearsal").Rank(), Forks(None, print)
jit_stubs = [stub for jit in OTHER_JITS.values() for stub in jit.stubs(idle)]
Patches(print).add([*rank.stubs(idle, False), *peers.STUBS, *jit_stubs])
if rank.reads_values and __name__ != "__main__":
    from dgprecompile.rehearsal.stage.values import compute_small_tensors

    compute_small_tensors()


def main():
    keywords = {"load_format": "dummy", "skip_tokenizer_init": True, **json.loads(KEYWORDS)}
    if ENGINE == "vllm":
        import vllm

        vllm.LLM(MODEL, **keywords)
    else:
        import sglang

        sglang.Engine(model_path=MODEL, **keywords).shutdown()
    print(json.dumps("started"), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
