import sys

import pytest

from dgprecompile.core.sizes import parse_size
from tests.dgprecompile.configs import TOY, write
from tests.support import TINY, cli, fake_nvcc, run

V3 = ["--model", "deepseek-ai/DeepSeek-V3", "--tp", "8"]


@pytest.mark.quick
def test_plan_is_a_table_and_needs_no_torch():
    done = run(sys.executable, "-X", "importtime", "-m", "dgprecompile", "plan", *V3, "--port", "1", "-dph").ok()
    row = next(line for line in done.out.splitlines() if line.startswith("o_proj"))
    assert row.split()[1:8] == ["normal", "7168", "2048", "1", "1..16384", "272", "MiB"]
    assert "Ignored flags: --port -dph" in done.out
    assert " torch" not in done.err and "huggingface_hub" not in done.err


def test_the_cache_key_changes_when_the_kernels_can(tmp_path):
    def key(*options, **env):
        return cli("plan", "--json", *V3, *options, env=env).ok().json["cache_key"]

    assert key("--gpu=h100") == key("--gpu=h200", "--port=1", "--jobs=1")
    other_nvcc = fake_nvcc(tmp_path, version="echo release 13.9,")
    keys = [
        key(),
        key("--gpu=h20"),
        key("--ep=8"),
        key("--mode=fast"),
        key(DG_JIT_WITH_LINEINFO="1"),
        key(**other_nvcc),
    ]
    assert len(set(keys)) == len(keys)
    assert key(CUDA_HOME=tmp_path) is None


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["plna"], "No such command"),
        (["bake"], "nothing to plan"),
        ([*TINY, "--gpu=v100"], "expected one of h100"),
        ([*TINY, "--max-m=0"], "--max-m is 0"),
        ([*TINY, "--jobs=0"], "--jobs"),
        ([*TINY, "--memory-budget=lots"], "such as 512MiB"),
        ([*TINY, "--shard=3/2"], "I/N"),
        ([*TINY, "--cache-dir="], "cache folder"),
        (["--model", "./nowhere"], "no file or folder"),
        ([*V3, "--deployments=x"], "its own models"),
        (["import", "nowhere.tar.gz"], "cannot be read"),
    ],
)
@pytest.mark.quick
def test_bad_input(arguments, phrase):
    done = cli(*arguments, "--json").failed(2, phrase)
    assert done.json["exit_status"] == 2


@pytest.mark.quick
def test_a_model_without_calls(tmp_path):
    options = ["--model", write(tmp_path, TOY, quantization_config=None), "--cache-dir", tmp_path / "jit", "--json"]
    cli(*options).failed(2, "makes no DeepGEMM calls")
    assert cli(*options, "--allow-empty").ok().json["kernels"] == 0


@pytest.mark.quick
def test_text_from_a_config_cannot_steer_the_terminal(tmp_path):
    done = cli("plan", "--model", write(tmp_path, TOY, quantization_config={"quant_method": "\x1b[2J"})).failed(
        2, r"\x1b[2j"
    )
    assert "\x1b" not in done.err


@pytest.mark.parametrize(
    ("text", "size"), [("512", 512), ("2GB", 2 * 10**9), ("2g", 2 << 30), ("1.5 GiB", 3 << 29), ("0", 0)]
)
@pytest.mark.quick
def test_sizes(text, size):
    assert parse_size(text) == size
