"""Calls that the real engines were seen to make, or that their source shows."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from dgprecompile import InputError, plan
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
from tests.dgprecompile.configs import DEEPEP, OTHER_MODELS, write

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


@pytest.mark.parametrize(
    ("engine", "name", "variable", "kinds"),
    [
        ("sglang", V3, "SGLANG_ENABLE_JIT_DEEPGEMM", set()),
        ("sglang", V32, "SGL_ENABLE_JIT_DEEPGEMM", {"logits", "paged_logits", "paged_metadata"}),
        ("vllm", V3, "VLLM_USE_DEEP_GEMM", set()),
        ("vllm", V32, "VLLM_USE_DEEP_GEMM", {"logits", "paged_logits", "paged_metadata"}),
        ("vllm", V4, "VLLM_USE_DEEP_GEMM", {"logits", "paged_logits", "paged_metadata", "einsum", "prenorm"}),
    ],
)
def test_what_an_off_switch_leaves(engine, name, variable, kinds):
    found = calls(engine, name, "-tp 8", **{variable: "0"})
    assert {call.shape.kind for call in found.calls} == kinds
    assert found.elsewhere[0].endswith("is off")


def test_sglang_before_1_0_copies_its_old_variables_over_the_new():
    both = {"SGL_ENABLE_JIT_DEEPGEMM": "0", "SGLANG_ENABLE_JIT_DEEPGEMM": "1"}
    assert [len(reach("sglang", V3, "--tp 8", version=v, **both)) for v in ("0.5.23", "1.0.1")] == [0, 6]
    old = Variables(SGL_DG_CACHE_DIR="/old", SGLANG_DG_CACHE_DIR="/new", SGL_JIT_DEEPGEMM_FAST_WARMUP="1")
    assert (ENGINES["sglang"].cache_folder(old), ENGINES["sglang"].sweep_mode(old)) == ("/old", "fast")


def test_vllm_does_not_read_its_old_all_to_all_variable(caplog):
    flags = "-dp 8 --enable-expert-parallel"
    assert reach("vllm", V3, flags, VLLM_ALL2ALL_BACKEND="deepep_low_latency") == reach("vllm", V3, flags)
    assert "pass --all2all-backend" in caplog.text


def test_sglang_can_keep_v4s_first_projections_apart():
    fused, apart = (reach("sglang", V4, "--tp 2", SGLANG_OPT_FUSE_WQA_WKV=value).keys() for value in "10")
    assert (fused - apart, apart - fused) == ({"normal:1536x4096"}, {"normal:1024x4096", "normal:512x4096"})


@pytest.mark.parametrize(
    ("engine", "flags", "dense"),
    [
        ("sglang", "--fp8-gemm-backend flashinfer_deepgemm", True),
        ("sglang", "--fp8-gemm-backend triton", False),
        ("vllm", "--linear-backend flashinfer_cutlass", True),
        ("vllm", "--linear-backend flashinfer_trtllm", True),
        ("vllm", "--linear-backend cutlass", False),
        ("vllm", "--linear-backend cutlass --kernel-config.linear_backend_per_quant.fp8_block_w8a8 deep_gemm", True),
        ("vllm", """--kernel-config '{"linear_backend_per_quant": {"fp8_block_w8a8": "triton"}}'""", False),
    ],
)
def test_dense_backends_that_end_in_deep_gemm(engine, flags, dense):
    assert ("normal:2112x7168" in reach(engine, V3, f"-tp 8 {flags}")) == dense


@pytest.mark.parametrize(
    ("flags", "tokens", "requests"),
    [
        ("", 8192, 1024),
        ("--performance-mode throughput", 16384, 2048),
        ("--performance-mode throughput --max-num-batched-tokens 4096 --max-num-seqs 8", 4096, 8),
        ("--no-enable-chunked-prefill --max-model-len 32K", 32768, 1024),
        ("--no-enable-chunked-prefill --max-model-len auto", 163840, 1024),
        ("--max-num-seqs 2 --max-model-len 1024", 2048, 2),
        ("--max-num-seqs 8 --spec-method mtp --spec-tokens 2", 8192, 24),
    ],
)
def test_vllms_limits(flags, tokens, requests):
    tops = reach("vllm", V32, f"-tp 8 {flags}")
    assert (tops["normal:2112x7168"], tops["paged_metadata:64x128 (page 64)"]) == (tokens, requests)


@pytest.mark.parametrize(
    ("name", "flags", "rows"),
    [
        (V32, "", 4096),
        (V32, "--speculative-algorithm EAGLE", 48 * 4),
        (V32, "--speculative-algorithm EAGLE --max-running-requests 100", 100 * 4),
        (V32, "--speculative-algorithm NEXTN --dp 8 --enable-dp-attention", 6 * 4),
        (V32, "--speculative-algorithm EAGLE --speculative-num-steps 5 --speculative-eagle-topk 1", 48 * 6),
        (V32, "--speculative-algorithm NGRAM", 4096 * 4),
        (V32, "--max-running-requests 100 --moe-a2a-backend deepep", 104),
        (V4, "", 256),
        (V4, "--speculative-algorithm EAGLE", 256 * 4),
    ],
)
def test_sglangs_limit_on_requests(name, flags, rows):
    assert reach("sglang", name, f"--tp 8 {flags}")["paged_logits:64x128 (page 64)"] == rows


def test_sglang_schedules_v4s_indexer_with_a_kernel_of_its_own():
    schedule = "paged_metadata:64x128 (page 64)"
    assert schedule not in reach("sglang", V4, "--tp 4")
    assert reach("sglang", V4, "--tp 4", SGLANG_OPT_USE_JIT_INDEXER_METADATA="0")[schedule] == 8192


def test_micro_batches_leave_sms_to_communication():
    flags = "-dp 8 --enable-expert-parallel --all2all-backend deepep_high_throughput"
    assert reach("vllm", V3, f"{flags} --ubatch-size 3") == reach("vllm", V3, f"{flags} --enable-dbo")
    assert "normal:2112x7168 (112 SMs)" not in reach("vllm", V3, f"{flags} --ubatch-size 1")


def test_vllm_takes_a_count_in_quotes():
    flags = """-dp 16 -ep --moe-backend deep_gemm --eplb-config '{"num_redundant_experts": "%s"}'"""
    assert "contiguous:4096x7168x18" in reach("vllm", V3, flags % 32)
    with pytest.raises(InputError, match="'many'; expected a whole number"):
        calls("vllm", V3, flags % "many")


@pytest.mark.parametrize("name", ["Qwen3-Next-80B", "Qwen3.5-35B"])
def test_vllm_splits_the_input_layer_of_qwens_draft(name, tmp_path):
    found = calls("vllm", write(tmp_path, OTHER_MODELS[name]), f"-tp 2 {MTP}")
    assert [str(call.shape) for call in found.calls if call.layer == "mtp.fc"] == ["normal:1024x4096"]


def test_capability_12_under_sglang():
    assert calls("sglang", V3, "--tp 8", SM120).calls == calls("sglang", V4, "--tp 4", SM120).calls == []
    assert reach("sglang", V3, "--tp 8 --fp8-gemm-backend deep_gemm", SM120) == reach("sglang", V3, "--tp 8")
    assert "fp4_masked:4096x4096x32" in reach("sglang", V4, DEEPEP, SM120)


def test_capability_12_under_vllm(tmp_path):
    drafts = "--speculative-config.num_speculative_tokens 3"
    found = calls("vllm", V32, f"-tp 8 --block-size 32 {drafts}", SM120)
    paged = {(call.shape.groups, call.shape.page) for call in found.calls if call.shape.kind == "paged_logits"}
    assert (paged, styles(found, "logits")) == ({(1, 64), (2, 64)}, {"vllm"})
    assert "contiguous:512x7168x256 (psum, fitted alignment)" in reach("vllm", V3, "-tp 8", SM120)
    assert calls("vllm", write(tmp_path, OTHER_MODELS["Qwen3.5-35B"]), "", SM120).calls == []
    assert reach("vllm", V3, "-tp 8", replace(SM120, minor=1, memory_gib=119))["normal:2112x7168"] == 2048


@pytest.mark.parametrize(
    ("engine", "flags", "phrase"),
    [
        ("sglang", "--enable-dsa-fp4-indexer", "FP4 indexer"),
        ("sglang", "--dcp-size 8", "query projection"),
        ("sglang", "--speculative-algorithm EAGLE --speculative-adaptive", "other draft lengths"),
        ("vllm", "--attention-config.indexer_kv_dtype mxfp4", "FP4 indexer"),
        ("vllm", "-dcp 8", "query projection"),
    ],
)
def test_what_the_rules_do_not_know_is_listed(engine, flags, phrase):
    [line] = calls(engine, GLM, f"-tp 8 {flags}", B200).not_covered
    assert phrase in line


def test_two_batch_overlap_leaves_deepep_20_sms_on_blackwell_too():
    found = calls("sglang", V3, f"{DEEPEP} --enable-two-batch-overlap", B200, "1.0.1").calls
    assert {call.shape.num_sms for call in found} == {0, 128}


def test_sglangs_bf16_logits_are_listed():
    [line] = calls("sglang", GLM, "--tp 8", B200, SGLANG_DSA_INDEXER_BF16_LOGITS="1").not_covered
    assert "BF16 logits" in line


@pytest.mark.parametrize(
    ("flags", "same"),
    [
        ("--enable-waterfill", "--enable-waterfill --moe-a2a-backend deepep"),
        ("--moe-runner-backend megamoe", "--moe-a2a-backend megamoe"),
        (
            "--moe-runner-backend deep_gemm --moe-a2a-backend flashinfer_nvlink_one_sided",
            "--moe-runner-backend deep_gemm --moe-a2a-backend flashinfer",
        ),
    ],
)
def test_other_ways_to_choose_sglangs_all_to_all(flags, same):
    found, expected, plain = (calls("sglang", V3, f"--tp 8 {more}", B200) for more in (flags, same, ""))
    assert (found.calls, found.not_covered) == (expected.calls, expected.not_covered)
    assert found.calls != plain.calls


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("sglang", "--speculative-draft-model-path org/draft --speculative-draft-model-revision v2"),
        ("vllm", "--speculative-config.model org/draft --speculative-config.revision v2"),
    ],
)
def test_a_draft_model_keeps_its_revision(engine, flags):
    assert ENGINES[engine].draft(parse_flags(ENGINES[engine], flags))[:2] == ("org/draft", "v2")


@pytest.mark.parametrize("engine", ENGINES)
def test_a_kept_rehearsal_goes_by_every_variable_that_the_rules_read(engine):
    files = Path(ENGINES[engine].part("rules").__file__).parent.glob("*.py")
    source = "".join(file.read_text() for file in files if file.stem in ("rules", "experts", "layout"))
    names = set(re.findall(rf'"({engine.upper()}_[A-Z0-9_]+)"', source))
    assert names and set(filter(ENGINES[engine].part("settings").TABLE.may_change_kernels, names)) == names


def test_vllms_replicas_may_be_given_by_a_variable():
    def requests(flags, **env):
        return plan(QWEN, f"-ep --moe-backend deep_gemm {flags}", engine="vllm", gpu="h200", env=env).requests

    assert requests("", VLLM_DP_SIZE="8") == requests("-dp 8", VLLM_DP_SIZE="2") != requests("")
