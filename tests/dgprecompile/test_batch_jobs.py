"""The plugin in the real `vllm.LLM` and `sglang.Engine`, on the dry device."""

import json
import os

import pytest

from dgprecompile.core import gpus
from dgprecompile.dry_device.engine import engine_environment
from dgprecompile.engines import find_stack
from dgprecompile.host.processes import ChildProcesses
from tests.dgprecompile.configs import TOY, write
from tests.support import cli, engine_python, entries, run

KEYWORDS = {
    "sglang": {"chunked_prefill_size": 16, "max_running_requests": 2, "context_length": 64, "disable_cuda_graph": True}
    | {
        "attention_backend": "triton",
        "sampling_backend": "pytorch",
        "grammar_backend": "none",
        "max_total_tokens": 512,
    },
    "vllm": {"max_num_batched_tokens": 16, "max_num_seqs": 2, "max_model_len": 64, "enforce_eager": True}
    | {"attention_backend": "TRITON_ATTN", "kv_cache_memory_bytes": 1 << 26},
}
VARIABLES = {
    **dict.fromkeys(("DGPRECOMPILE", "DGPRECOMPILE_STRICT", "HF_HUB_OFFLINE", "TORCHDYNAMO_DISABLE"), 1),
    **dict.fromkeys(("VLLM_USE_FLASHINFER_SAMPLER", "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER"), 0),
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "DGPRECOMPILE_MAX_M": 16,
}


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_an_engine_that_is_started_from_python_loads_what_was_baked(engine, tmp_path):
    python, model, cache = engine_python(engine), write(tmp_path, TOY), tmp_path / "jit"
    keys = "".join(f"flags.{name} = {json.dumps(value)}\n" for name, value in KEYWORDS[engine].items())
    (tmp_path / "job.toml").write_text(f'[[deployment]]\nmodel = "{model}"\n{keys}')
    options = ["--deployments", tmp_path / "job.toml", "--max-m=16", "--no-from-engine", "--gpu=h200"]
    cli("bake", *options, "--cache-dir", cache, python=python, env=VARIABLES).ok()
    baked = entries(cache)
    with ChildProcesses() as children:
        stack = find_stack("sglang", gpus.parse("h200"))
        env = {**engine_environment(children, stack), **VARIABLES, "TMPDIR": children.folder, "HOME": tmp_path}
        env |= {"DG_JIT_CACHE_DIR": cache, "DGPRECOMPILE_EVENTS": tmp_path / "events"}
        env["PATH"] = f"{os.environ['PATH']}:{os.path.dirname(python)}"
        done = run(
            python, "-m", "tests.programs.batch_job", engine, model, json.dumps(KEYWORDS[engine]), env=env, timeout=400
        ).ok()
    event, start = map(json.loads, (tmp_path / "events").read_text().splitlines())
    assert start["event"] == "start" and start["parts"]["imports"] > 0 < start["parts"]["weights"]
    assert "may not be" not in done.out + done.err
    assert (event["event"], event["compiled"]) == ("load", 0) and 0 < event["loaded"] == len(baked)
    assert '"started"' in done.out and entries(cache) == baked
