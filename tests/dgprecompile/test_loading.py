"""Every kind is loaded by a launch on zeros, and one bad address would end a server."""

import json
import shlex
import sys

import pytest

from dgprecompile import plan
from tests.support import cli, entries, forbidden_nvcc, program, python_for

V32, V4 = "deepseek-ai/DeepSeek-V3.2", "deepseek-ai/DeepSeek-V4-Flash"
OVERLAP = "--tp 8 --dp 8 --enable-dp-attention --moe-a2a-backend deepep --enable-two-batch-overlap"
SPECULATION = "-tp 8 --moe-backend deep_gemm --speculative-config.num_speculative_tokens 3"
LOW_LATENCY = "-dp 8 --enable-expert-parallel --all2all-backend deepep_low_latency"


def load(folder, *options, env=(), python=sys.executable, **keywords):
    """Loads all that `folder`/jit holds, with the compiler forbidden."""
    cache, env = folder / "jit", {**dict(env), **forbidden_nvcc(folder)}
    seen = program("load", cache, json.dumps(keywords), *options, env=env, python=python)
    assert (seen["loaded"], seen["compiled_while_loading"]) == (len(entries(cache)), [])
    if "LD_PRELOAD" not in env:
        assert seen["changed_bytes"] == 0
    return seen


def bake(folder, shapes, max_m):
    cli(*(f"--shape={shape}" for shape in shapes), f"--max-m={max_m}", "--cache-dir", folder / "jit").ok()
    return {"shapes": shapes, "max_m": max_m}


@pytest.mark.stack
def test_the_other_kinds_load_on_zeros(device, tmp_path):
    shapes = ["bf16_contiguous:256x512x2", "einsum:256x512x2", "prenorm:24x512"]
    shapes += ["logits:64x128", "paged_logits:64x128", "paged_metadata:64x128"]
    assert load(tmp_path, env=device, **bake(tmp_path, shapes, 128))["loaded"] >= len(shapes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("engine", "model", "flags", "kinds"),
    [
        ("sglang", V32, OVERLAP, "masked mla_bmm bf16_normal logits paged_logits"),
        ("sglang", V4, "--tp 8", "einsum prenorm paged_metadata"),
        ("vllm", V32, SPECULATION, "contiguous logits paged_logits"),
        ("vllm", V32, LOW_LATENCY, "masked"),
        ("vllm", V4, "-tp 8", "einsum prenorm"),
    ],
    ids=["sglang-overlap", "sglang-v4", "vllm-speculation", "vllm-low-latency", "vllm-v4"],
)
def test_a_whole_deployment_loads_and_is_right(engine, model, flags, kinds, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_USE_DEEPGEMM_BMM", "1")
    monkeypatch.setenv("SGLANG_OPT_FP8_WO_A_GEMM", "1")
    monkeypatch.setenv("SGLANG_OPT_BF16_FP32_GEMM_ALGO", "deep_gemm")
    monkeypatch.setenv("SGLANG_OPT_USE_JIT_INDEXER_METADATA", "0")
    python = python_for(engine)
    keywords = {"model": model, "flags": flags, "engine": engine, "max_m": 128}
    assert {shape.kind for shape in plan(**keywords).requests} >= set(kinds.split())
    options = [f"--model={model}", *shlex.split(flags), f"--engine={engine}", "--max-m=128"]
    options += ["--cache-dir", tmp_path / "jit", "--json", "--no-from-engine", "--allow-partial"]  # the rules' kernels
    cli(*options, env={"CUDA_VISIBLE_DEVICES": ""}, python=python).ok()
    kernels = load(tmp_path, python=python, **keywords)["loaded"]
    assert cli("verify", "--on-gpu", *options, python=python).ok().json["checked_on_gpu"] == kernels


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "kernels"), [("masked", 2), ("bf16_masked", 1)])
def test_large_weights_load_in_little_memory_or_else_in_a_plain_buffer(kind, kernels, tmp_path):
    keywords = bake(tmp_path, [f"{kind}:4096x7168x32"], 16)
    seen = load(tmp_path, f"--budget={128 << 20}", **keywords)
    assert (seen["loaded"], seen["not_loaded"]) == (kernels, [])
    assert seen["peak"] < 64 << 20
    assert load(tmp_path, "--no-mirror", **keywords)["peak"] >= 32 * 4096 * 7168
