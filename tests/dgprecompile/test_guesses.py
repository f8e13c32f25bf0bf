"""What cannot be known is asked for, and what is assumed is named."""

import json

import pytest

from dgprecompile import InputError, plan, verify
from tests.dgprecompile.configs import V3, write
from tests.support import cli

pytestmark = pytest.mark.quick

QWEN = "Qwen/Qwen3-32B-FP8"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
IDLE = ["--model", QWEN, "--allow-empty"], {**NO_GPU, "SGLANG_ENABLE_JIT_DEEPGEMM": 0}


@pytest.mark.parametrize("command", ["plan", "bake"])
def test_the_default_gpu_is_named(command):
    options, env = IDLE
    assert "For H100/H200, since no GPU was found or named" in cli(command, *options, env=env).ok().out
    reports = [cli(command, *options, *gpu, "--json", env=env).ok().json for gpu in ([], ["--gpu=h20"])]
    assert [(report["gpu"], report["gpu_assumed"]) for report in reports] == [("h200", True), ("h20", False)]


def test_verify_asks_for_the_gpu(monkeypatch):
    cli("verify", *IDLE[0], env=IDLE[1]).failed(2, "found no GPU", "Give --gpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match="Give --gpu"):
        verify(plan(QWEN))


def test_a_plan_is_for_one_gpu():
    with pytest.raises(InputError, match="gpu is a list; expected one name"):
        plan(QWEN, gpu=["h200", "b200"])


def test_the_top_of_the_json_describes_every_gpu():
    options = ["plan", "--model=deepseek-ai/DeepSeek-V4-Flash", "--tp=4", "--json"]
    each = [cli(*options, f"--gpu={gpu}").ok().json for gpu in ("b200", "h200")]
    both = cli(*options, "--gpu=b200", "--gpu=h200").ok().json
    assert both.keys() == each[0].keys() and (both["gpu"], both["architecture"]) == (
        "b200, h200",
        "sm100:148, sm90:132",
    )
    assert both["shapes"] == each[0]["shapes"] + each[1]["shapes"] and both["shapes"][0]["gpu"] == "b200"
    for key in ("not_covered", "not_deep_gemm"):
        assert set(both[key]) == {*each[0][key], *each[1][key]}


@pytest.fixture
def both_engines(tmp_path):
    """Planning looks only for their folders."""
    for name in ("sglang", "vllm"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
    return {"PYTHONPATH": tmp_path}


@pytest.mark.parametrize(
    ("flags", "engine"),
    [
        ("", None),
        ("--tp 2 --port 1", None),
        ("--tensor-parallel-size 2 --trust-remote-code", None),
        ("--tp 2 --mem-fraction-static 0.8", "sglang"),
        ("--tensor-parallel-size 2 --gpu-memory-utilization 0.8", "vllm"),
        ("-tp 2", "vllm"),
        ("--tp 2 --engine vllm", "vllm"),
    ],
)
def test_with_both_engines_installed_the_flags_must_choose(flags, engine, both_engines):
    done = cli("plan", "--model", QWEN, "--json", *flags.split(), env=both_engines)
    assert done.ok().json["engine"] == engine if engine else done.failed(2, "--engine sglang or --engine vllm")


def test_with_both_engines_installed_no_cache_is_the_default(both_engines, tmp_path):
    cli("prune", env=both_engines).failed(2, "both installed")
    cli("prune", "--cache-dir", tmp_path / "jit", env=both_engines).ok()


def test_a_quantization_file_that_may_exist_is_not_taken_to_be_absent(tmp_path):
    repository, commit = tmp_path / "hub" / "models--org--model", "0" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    (snapshot / "config.json").write_text(json.dumps({**V3, "quantization_config": None}))
    options = ["plan", "--model=org/model", "--tp=8", "--allow-empty", "--json"]
    env = {"HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": 1}
    cli(*options, env=env).failed(2, "hf_quant_config.json is not in the local Hub cache", "give --model a folder")

    # The Hub's client notes a file that it has asked for in vain.
    (absent := repository / ".no_exist" / commit).mkdir(parents=True)
    (absent / "hf_quant_config.json").touch()
    assert cli(*options, env=env).ok().json["shapes"] == []
    (snapshot / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8_BLOCK_SCALES"}}')
    (absent / "hf_quant_config.json").unlink()
    assert cli(*options, env=env).ok().json["shapes"] != []


def test_a_modelopt_config_needs_its_details(tmp_path):
    with pytest.raises(InputError, match=r"expected a hf_quant_config\.json beside it"):
        plan(write(tmp_path, V3, quantization_config={"quant_method": "modelopt"}), gpu="h200")


@pytest.mark.parametrize("kind", ["masked", "contiguous", "bf16_masked", "fp4_contiguous", "mla_bmm", "einsum"])
def test_a_grouped_shape_needs_its_groups(kind):
    with pytest.raises(InputError, match=f"expected {kind}:4096x7168xGROUPS") as raised:
        plan(shapes=[f"{kind}:4096x7168"], gpu="b200")
    assert raised.value.exit_status == 2
