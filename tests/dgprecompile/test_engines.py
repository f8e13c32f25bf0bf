"""The real SGLang 0.5.23 and vLLM 0.35.0, on the dry device."""

import pytest

from dgprecompile import plan
from dgprecompile.core import gpus
from dgprecompile.discovery.driver import discover
from dgprecompile.engines import find_stack
from dgprecompile.host import stand_ins
from dgprecompile.host.processes import ChildProcesses
from tests.dgprecompile.configs import DEEPEP, V3, write
from tests.support import cli, engine_python, entries, forbidden_nvcc, on, real_nvcc, run

SERVER = ["--attention-backend=triton", "--sampling-backend=pytorch", "--skip-tokenizer-init", "--disable-cuda-graph"]


@pytest.fixture
def in_sglang(dry, tmp_path):
    def start(scenario, max_m, flags, **env):
        env = {**dry(), "SGLANG_DG_CACHE_DIR": tmp_path / "jit", "HF_HUB_OFFLINE": "1", **env}
        return run(engine_python("sglang"), "-m", "tests.programs.in_sglang", scenario, max_m, *flags, *SERVER, env=env)

    return start


@pytest.fixture
def deepseek(tmp_path):
    return [f"--model-path={write(tmp_path, V3, model_type='deepseek_v3', torch_dtype='bfloat16')}", *DEEPEP.split()]


def test_sglangs_own_sweep_over_a_baked_cache_compiles_nothing(in_sglang, deepseek, tmp_path):
    cli(*deepseek, "--max-m=16", "--cache-dir", tmp_path / "jit").ok()
    # Contiguous kernels start at 128 rows.
    cli(
        "--shape=contiguous:4096x7168x32",
        "--shape=contiguous:7168x2048x32",
        "--max-m=128",
        "--cache-dir",
        tmp_path / "jit",
    ).ok()
    assert in_sglang("own_sweep", 16, deepseek, **forbidden_nvcc(tmp_path)).last_json == {"top": 128}


def test_every_key_of_sglangs_whole_sweep_is_planned(in_sglang, deepseek, tmp_path):
    done = in_sglang("own_sweep", 0, deepseek, DG_JIT_NVCC_COMPILER=stand_ins.recorder(tmp_path, real_nvcc()))
    assert done.last_json == {"top": 16384}
    with ChildProcesses() as children:
        sweeps = discover(
            children, find_stack("sglang", gpus.parse("h200")), plan(None, deepseek, gpu="h200").requests, 2
        )
    theirs = {entry.name for entry in entries(tmp_path / "jit")}
    assert len(theirs) > 60 and theirs <= {entry for sweep in sweeps.values() for entry in sweep.sources}


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_plugins_are_inert_until_asked_for(engine):
    script = (
        f"import sys, dgprecompile.launch.plugins as p; before = list(sys.meta_path); p.register_{engine}();"
        "print(sys.meta_path != before, 'torch' in sys.modules)"
    )
    outputs = [
        run(engine_python(engine), "-c", script, env={"DGPRECOMPILE": value}).ok().out for value in (None, "0", "1")
    ]
    assert outputs == ["False False\n", "False False\n", "True False\n"]


def test_vllm_end_to_end(dry, tmp_path):
    python, env = engine_python("vllm"), {"VLLM_CACHE_ROOT": tmp_path}
    options = ["--shape=contiguous:256x512x2", "--shape=masked:256x512x2", "--max-m=128", "--gpu=h200", "--json"]
    baked = cli(*options, python=python, env=env).ok().json
    assert baked["cache_dir"] == str(tmp_path / "deep_gemm")
    assert any("Psum" in (entry / "kernel.cu").read_text() for entry in entries(tmp_path / "deep_gemm"))
    assert cli("verify", *options, python=python, env=env).ok().json["kernels"] == baked["kernels"]


def test_a_default_that_compiles_m_in_is_recorded(dry, tmp_path):
    script = (
        "import torch; from vllm.third_party import deep_gemm; x = torch.zeros(64, 64, device='cuda').bfloat16(); "
        "deep_gemm.bf16_gemm_tn(x, x, x); deep_gemm.bf16_gemm_nt(x, x, x)"
    )
    python, calls = engine_python("vllm"), tmp_path / "calls"
    device = {**dry(), "DG_JIT_NVCC_COMPILER": stand_ins.recorder(tmp_path, real_nvcc())}
    cli("run", "--record", calls, "--cache-dir", tmp_path, *on(device, python, "-c", script), python=python).ok()
    assert [len(shape.ms) for shape in plan(replay=[calls], max_m=100).shapes] == [1, 100]
