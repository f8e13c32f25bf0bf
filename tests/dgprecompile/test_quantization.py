"""Checkpoints that are not plain block FP8."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dgprecompile import InputError, plan
from dgprecompile.models.builtin import BUILT_IN
from dgprecompile.models.source import load_config
from tests.dgprecompile.configs import BLOCK_FP8, DEEPEP, OTHER_MODELS, TOY, V3, found, write
from tests.dgprecompile.test_models import DOWN, OUT, QKV, UP, WIDE, compressed
from tests.dgprecompile.test_rules import B200, GLM, QWEN, V4, calls, reach

pytestmark = pytest.mark.quick

NVFP4 = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "model.layers.*.self_attn*"]}
DRAFT = f"{DEEPEP} --deepep-mode low_latency --speculative-algorithm EAGLE --speculative-moe-runner-backend deep_gemm"
BF16_EXPERTS = {"bf16_masked:4096x7168x32", "bf16_masked:7168x2048x32"}


def modelopt(folder, config, section):
    model = write(folder, config, quantization_config=None)
    (model / "hf_quant_config.json").write_text(json.dumps({"quantization": section}))
    return model


def test_the_quantization_file_is_kept_as_it_is(tmp_path):
    model = modelopt(tmp_path, V3, NVFP4)
    for name in (model, model / "config.json"):
        assert load_config(str(name)).overridden({"hidden_size": 1}).quant_file == {"quantization": NVFP4}
    assert load_config(str((model / "config.json").rename(model / "other.json"))).quant_file is None


def test_an_nvfp4_checkpoint_is_not_taken_for_bf16(tmp_path):
    with pytest.raises(InputError, match="no DeepGEMM calls: it is quantized with ModelOpt's NVFP4"):
        plan(modelopt(tmp_path, V3, NVFP4), DEEPEP, engine="sglang")
    named = calls("sglang", tmp_path / "model", f"{DEEPEP} --moe-runner-backend deep_gemm")
    assert named.calls == [] and "NVFP4" in named.not_covered[0]


@pytest.mark.parametrize(
    ("section", "phrase"),
    [
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": [1]}, "an object of objects"),
        ({"quant_algo": "NVFP4", "exclude_modules": "all"}, "a list of names"),
    ],
)
def test_bad_quantization_files(section, phrase, tmp_path):
    with pytest.raises(InputError, match=phrase):
        plan(modelopt(tmp_path, V3, section))


def test_w4afp8_has_block_fp8_in_all_but_its_routed_experts(tmp_path):
    model = modelopt(tmp_path, V3, {"quant_algo": "MIXED_PRECISION"})
    unfused = reach("sglang", "deepseek-ai/DeepSeek-V3", "--tp 8 --disable-shared-experts-fusion")
    assert reach("sglang", model, "--tp 8") == unfused
    assert {call.shape.kind for call in calls("sglang", model, DEEPEP).calls} == {"normal"}


def test_modelopts_own_block_fp8(tmp_path):
    whole = {"quant_algo": "FP8_PB_WO", "exclude_modules": ["model.layers.*.mlp*"]}
    assert found(plan(modelopt(tmp_path, WIDE, whole))) == {QKV, OUT}
    kinds = {"self_attn.o_proj": "FP8_BLOCK_SCALES", "mlp.down_proj": "NVFP4"}
    layers = {f"model.layers.1.{name}": {"quant_algo": kind} for name, kind in kinds.items()}
    assert found(plan(modelopt(tmp_path, WIDE, {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}))) == {OUT}


def test_sglang_converts_parts_of_an_nvfp4_checkpoint(tmp_path):
    model = modelopt(tmp_path, V3, NVFP4)
    assert reach("sglang", model, DEEPEP, B200, SGLANG_NVFP4_CKPT_FP8_GEMM_IN_ATTN="1").keys() == {"normal:24576x1536"}
    assert reach("sglang", model, DRAFT, B200).keys() == BF16_EXPERTS
    assert reach("sglang", model, DRAFT, B200, SGLANG_NVFP4_CKPT_FP8_NEXTN_MOE="1").keys() == {
        *("masked:4096x7168x32", "masked:7168x2048x32"),
        *("normal:4096x7168", "normal:7168x2048"),  # the draft's shared expert
    }
    assert reach("sglang", model, f"{DRAFT} --speculative-algorithm EAGLE3", B200) == {}


@pytest.mark.parametrize("name", ["model.layers.61", "mtp.layers.0.mlp.experts"])
def test_a_draft_layer_that_the_checkpoint_leaves_in_bf16(name, tmp_path):
    model = write(tmp_path, V3, quantization_config={**BLOCK_FP8, "modules_to_not_convert": [name]})
    assert (
        reach("sglang", model, DRAFT).keys() - reach("sglang", "deepseek-ai/DeepSeek-V3", DRAFT).keys() == BF16_EXPERTS
    )


def test_a_draft_layer_that_the_flags_leave_in_bf16():
    assert reach("sglang", GLM, f"{DRAFT} --speculative-draft-model-quantization unquant").keys() > {
        f"{kind}:4096x6144x32" for kind in ("masked", "bf16_masked")
    }


def test_an_empty_plan_accounts_for_dense_gemms_that_are_left_out(tmp_path):
    model = write(tmp_path, BUILT_IN[QWEN], quantization_config={**BLOCK_FP8, "ignored_layers": ["self_attn", "gate"]})
    with pytest.raises(InputError, match="leaves them all out; the routed experts"):
        plan(model, engine="vllm", gpu="h200")


def test_sglang_gives_deep_gemm_per_tensor_experts_as_blocks(tmp_path):
    model, flags = write(tmp_path, BUILT_IN[QWEN], quantization_config=None), f"{DEEPEP} --deepep-mode normal"
    assert reach("sglang", model, flags) == {}
    experts = {"contiguous:3072x4096x16", "contiguous:4096x1536x16"}
    assert reach("sglang", model, f"{flags} --quantization fp8").keys() == experts


@pytest.mark.parametrize("flags", ["--quantization fp8_per_block", "--quantization-config.linear fp8_per_block"])
def test_vllm_makes_blocks_as_it_loads(flags, tmp_path):
    assert reach("vllm", write(tmp_path, WIDE, quantization_config=None), flags).keys() == {QKV, OUT, UP, DOWN}


def test_vllm_makes_blocks_of_qwens_router_too(tmp_path):
    model, flags = write(tmp_path, BUILT_IN[QWEN], quantization_config=None), "-tp 8 --moe-backend deep_gemm"
    at_load, stored = reach("vllm", model, f"{flags} -q fp8_per_block"), reach("vllm", QWEN, flags)
    assert at_load == {**stored, "normal:128x4096": 8192} != stored


def test_targets_that_name_a_fused_module(tmp_path):
    model = write(tmp_path, WIDE, quantization_config=compressed(targets=["re:.*(qkv|gate_up)_proj$"]))
    assert found(plan(model)) == {QKV, UP}
    model = write(tmp_path, BUILT_IN[V4], quantization_config=compressed(targets=[r"re:.*\.attn\.fused_wqa_wkv$"]))
    assert found(plan(model, engine="vllm", gpu="b200"), "normal") == {"normal:1536x4096"}


def test_a_named_module_goes_by_its_own_group(tmp_path):
    section = compressed(ignore=["re:.*gate$"])
    section["config_groups"]["group_1"] = {"weights": {"type": "float", "num_bits": 4}, "targets": ["re:.*experts.*"]}
    model = write(tmp_path, BUILT_IN[QWEN], quantization_config=section)
    assert reach("vllm", model, "-tp 4 --moe-backend deep_gemm").keys() == {"normal:2304x4096", "normal:4096x2048"}


@pytest.mark.parametrize(("name", "wrapper"), [("Qwen/Qwen3-32B-FP8", "Qwen3VL"), (QWEN, "Qwen3VLMoe")])
def test_the_language_part_of_qwen3_vl(name, wrapper, tmp_path):
    text = {key: value for key, value in BUILT_IN[name].items() if key not in ("architectures", "quantization_config")}
    config = {
        "architectures": [f"{wrapper}ForConditionalGeneration"],
        "text_config": text,
        "vision_config": {"depth": 1},
    }
    whole = plan(write(tmp_path, config, quantization_config=BLOCK_FP8), "--tp 4", engine="sglang")
    assert whole.shapes == plan(name, "--tp 4", engine="sglang").shapes and "vision encoder" in whole.not_covered[0]
    usual = write(tmp_path, config, quantization_config=OTHER_MODELS["Qwen3.5-35B"]["quantization_config"])
    assert plan(usual, "--tp 4", engine="sglang").not_covered == ()


@pytest.mark.parametrize("pattern", ["(.*)*(.*)*x", ".*" * 20 + "!", "(.|.)" * 40 + "!"])
def test_a_slow_pattern_is_refused_even_off_the_main_thread(pattern, tmp_path, monkeypatch):
    monkeypatch.setattr("dgprecompile.models.patterns.MAX_SECONDS", 0.2)
    model, start = write(tmp_path, TOY, quantization_config=compressed(ignore=[f"re:{pattern}"])), time.monotonic()
    with ThreadPoolExecutor() as pool, pytest.raises(InputError, match=r"limit of 0\.2 seconds.*Simplify 're:"):
        pool.submit(plan, model).result()
    assert time.monotonic() - start < 10


def test_many_quick_patterns_share_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("dgprecompile.models.patterns.MAX_SECONDS", 0.2)
    ignore = [f"re:.*.*.*!{number}" for number in range(200)]
    with pytest.raises(InputError, match="limit of"):
        plan(write(tmp_path, V3, quantization_config=compressed(ignore=ignore)))


def test_an_intricate_pattern_that_is_quick_is_obeyed(tmp_path):
    ignore = [r"re:(\w+\.)*layers\.\d{1,3}\.self_attn\.(o|out)_proj$"]
    assert found(plan(write(tmp_path, WIDE, quantization_config=compressed(ignore=ignore)))) == {QKV, UP, DOWN}
