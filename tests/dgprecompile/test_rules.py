"""Calls that the real engines were seen to make, or that their source shows."""

from dataclasses import replace

import pytest

from dgprecompile import InputError
from dgprecompile.core.gpus import KNOWN
from dgprecompile.core.variables import Variables
from dgprecompile.engines import ENGINES
from dgprecompile.engines.engine import Deployment
from dgprecompile.engines.flag_reader import parse_flags
from dgprecompile.engines.sglang.plugin import flags_of
from dgprecompile.models.families import describe
from dgprecompile.models.model import Model
from dgprecompile.models.quantization import read_quantization
from dgprecompile.models.source import load_config

pytestmark = pytest.mark.quick

V3, V32, V4 = (f"deepseek-ai/DeepSeek-{version}" for version in ("V3", "V3.2", "V4-Flash"))
GLM, QWEN = "zai-org/GLM-5-FP8", "Qwen/Qwen3-235B-A22B-FP8"
H200, B200 = KNOWN["h200"], KNOWN["b200"]
SM120 = replace(H200, name="sm120", major=12, num_sms=188, memory_gib=95)
WHOLE_ATTENTION = {"normal:24576x1536", "normal:32768x512", "normal:7168x16384"}
MTP = "--speculative-config.method mtp --speculative-config.num_speculative_tokens 1"


def calls(engine, name, flags, gpu=H200, version=None, **variables):
    config, server = load_config(str(name)), ENGINES[engine]
    model = Model(config, describe(config), read_quantization(config))
    parsed = parse_flags(server, flags) if isinstance(flags, str) else flags
    return server.part("rules").calls_of(Deployment(version, model, parsed, Variables(variables), gpu))


def reach(*arguments, **options):
    """Each shape's largest M in serving."""
    found = calls(*arguments, **options).calls
    return {str(call.shape): call.max_m for call in sorted(found, key=lambda call: call.max_m)}


def styles(found, kind):
    return {call.shape.style for call in found.calls if call.shape.kind == kind}


def test_sglang_bounds_v4s_logits():
    assert [styles(calls("sglang", name, "--tp 4"), "logits") for name in (V4, V32)] == [{"bounded"}, {""}]


def test_vllms_first_v4_layer_reads_one_stream():
    assert {"prenorm:24x4096", "prenorm:24x16384"} <= reach("vllm", V4, "-tp 4").keys()
    assert "prenorm:24x4096" not in reach("sglang", V4, "--tp 4")


@pytest.mark.parametrize(("engine", "draft"), [("sglang", "--speculative-algorithm EAGLE"), ("vllm", MTP)])
def test_v4s_draft_layer_projects_every_stream(engine, draft):
    assert "normal:4096x4096" not in reach(engine, V4, "-tp 4")
    assert reach(engine, V4, f"-tp 4 {draft}")["normal:4096x4096"] == 4 * 8192


@pytest.mark.parametrize(
    ("name", "flags", "gpu", "style"),
    [
        (V32, "", B200, "vllm-bf16"),
        (V4, "", B200, "vllm-bf16"),
        (V32, "--attention-config.indexer_logits_dtype float32", B200, "vllm"),
        (GLM, "", B200, "vllm"),
        (V32, "", H200, "vllm"),
    ],
)
def test_vllms_logits_precision(name, flags, gpu, style):
    found = calls("vllm", name, f"-tp 8 {flags}", gpu)
    assert styles(found, "logits") == styles(found, "paged_logits") == {style}


def test_vllm_takes_experts_that_are_split_inside_a_block():
    attention = {"normal:1280x4096", "normal:4096x1024"}
    padded = {f"contiguous:{weight}x128{psum}" for weight in ("512x4096", "4096x256") for psum in ("", " (psum)")}
    assert (
        reach("vllm", QWEN, "-tp 8").keys() == reach("vllm", QWEN, "-tp 8", VLLM_USE_DEEP_GEMM="1").keys() == attention
    )
    assert reach("vllm", QWEN, "-tp 8 --moe-backend deep_gemm").keys() == attention | padded
    with pytest.raises(InputError, match="48 wide"):
        calls("vllm", QWEN, "-tp 32")


@pytest.mark.parametrize("flags", ["--enable-prefill-cp --cp-strategy zigzag", "--enable-prefill-context-parallel"])
def test_prefill_cp_gives_v3_deepep_and_whole_layers(flags):
    whole = "--tp 8 --dp 8 --enable-dp-attention --moe-a2a-backend deepep --moe-dense-tp-size 1"
    assert reach("sglang", V3, f"--tp 8 {flags}").keys() == reach("sglang", V3, whole).keys() > WHOLE_ATTENTION


@pytest.mark.parametrize(
    ("flags", "version", "gate_ups"),
    [
        ("--enable-prefill-cp --cp-strategy interleave", None, {4608}),
        ("--enable-prefill-cp --cp-strategy interleave", "0.5.16", {36864}),
        ("--enable-prefill-cp --cp-strategy interleave", "0.5.20", {4608, 36864}),
        ("--enable-nsa-prefill-context-parallel", None, {4608, 36864}),
        ("--enable-dsa-prefill-context-parallel --dsa-prefill-cp-mode in-seq-split", None, {36864}),
    ],
)
def test_prefill_cp_with_sparse_attention(flags, version, gate_ups):
    shapes = reach("sglang", V32, f"--tp 8 {flags}", version=version).keys()
    assert shapes > WHOLE_ATTENTION and "normal:3072x1536" not in shapes
    assert {n for n in (4608, 36864) if f"normal:{n}x7168" in shapes} == gate_ups
    assert ("masked:4096x7168x32" in shapes) == ("in-seq-split" in flags)


@pytest.mark.parametrize(
    ("name", "gpu", "sliced"),
    [(GLM, H200, {"normal:2048x2048", "normal:6144x2048"}), (V4, B200, {"normal:4096x1024", "einsum:1024x4096"})],
)
def test_decode_slices_the_attention_that_prefill_keeps_whole(name, gpu, sliced):
    flags = "--tp 8 --enable-prefill-cp --cp-strategy interleave"
    before, after = (reach("sglang", name, flags + more, gpu).keys() for more in ("", " --enable-cp-decode-attn-tp"))
    assert (after - before, before - after) == (sliced, set())


def test_a_live_servers_resolved_flags_give_the_same_calls():
    resolved = {"tp_size": 8, "attn_cp_size": 8, "enable_prefill_cp": True, "cp_strategy": "interleave"}
    live = flags_of({**resolved, "enable_cp_decode_attn_tp": True, "dsa_prefill_cp_mode": "round-robin-split"})
    typed = "--tp 8 --enable-prefill-cp --cp-strategy interleave --enable-cp-decode-attn-tp"
    assert reach("sglang", GLM, live) == reach("sglang", GLM, typed)
