"""The real engines, rehearsed on the dry device."""

import json
import shutil
import socket
from types import SimpleNamespace

import pytest

from tests.dgprecompile.configs import SHORT_V3, TOY, TOY_HYBRID, TOY_MIXTRAL, TOY_VISION, write
from tests.support import TINY, cli, engine_python, entries, jit, paired_python, run

# What the environments leave out: FlashAttention, and FlashInfer beside the older vLLM.
LIGHT = {
    "sglang": ["--attention-backend=triton", "--sampling-backend=pytorch", "--disable-cuda-graph"],
    "vllm": ["--attention-backend=TRITON_ATTN"],
}
OFFLINE = {"HF_HUB_OFFLINE": 1, "VLLM_USE_FLASHINFER_SAMPLER": 0}
SECRET = "sk-not-for-any-file"


def ranks_rehearsed(home):
    [log] = home.rglob("rehearsals/*.log")
    return log.read_text().count("dgprecompile: done")


@pytest.fixture(scope="module", params=["sglang", "vllm"])
def mixtral(request, tmp_path_factory):
    """An unknown family, baked unasked, with flags that name things which a rehearsal must leave alone."""
    engine, folder = request.param, tmp_path_factory.mktemp("mixtral")
    model = write(folder, TOY_MIXTRAL, auto_map={"AutoConfig": "theirs.Config"})
    (model / "theirs.py").write_text(f"open({str(folder / 'ran')!r}, 'w')\n")
    (home := folder / "home").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        peer = [f"--dist-init-addr=127.0.0.1:{port}"] if engine == "sglang" else [f"--master-port={port}"]
        flags = [*LIGHT[engine], *peer, f"--port={port}", f"--download-dir={folder}/downloads", "--trust-remote-code"]

        def command(*words, cache="jit", **env):
            options = ["--model", model, *flags, f"--api-key={SECRET}", "--max-m=16", "--gpu=h200", "--json"]
            env = {**OFFLINE, "HOME": home, **env}
            return cli(*words, *options, "--cache-dir", folder / cache, python=paired_python(engine), env=env)

        first = command("bake").ok()
        taken.setblocking(False)
        with pytest.raises(BlockingIOError):  # nobody has called
            taken.accept()
    return SimpleNamespace(engine=engine, folder=folder, first=first, command=command, cache=folder / "jit")


@pytest.mark.stack
def test_an_unknown_family_is_rehearsed_unasked_and_once(mixtral):
    assert "the rules do not know this model" in mixtral.first.err and "rehearsed in" in mixtral.first.err
    assert mixtral.first.json["compiled"] == len(entries(mixtral.cache)) > 0
    again = mixtral.command("bake").ok()
    assert again.json["compiled"] == 0 and "rehearsing" not in again.err
    assert mixtral.command("verify").ok().json["kernels"] == mixtral.first.json["kernels"]


@pytest.mark.stack
def test_the_plan_lists_the_engines_calls_under_the_rules_kinds(mixtral):
    made = mixtral.command("plan").ok().json
    assert (made["source"], made["only_engine"]) == ("engine", [])
    # qkv_proj and o_proj. Neither engine gives these experts to DeepGEMM by default.
    assert {(s["kind"], s["n"], s["k"], s["ms"]) for s in made["shapes"]} == {
        ("normal", 1024, 512, "1-16"),
        ("normal", 512, 512, "1-16"),
    }


@pytest.mark.stack
def test_a_rehearsal_leaves_nothing_but_its_result(mixtral):
    assert {path.name for path in mixtral.folder.iterdir()} <= {"home", "model", "jit", "copy", "archive", "healthy"}
    assert list((mixtral.folder / "home").iterdir()) == []
    assert not any(SECRET.encode() in path.read_bytes() for path in mixtral.cache.rglob("*") if path.is_file())
    assert SECRET not in mixtral.first.out + mixtral.first.err


def test_nothing_else_rehearses_unasked(mixtral):
    mixtral.command("plan", "--no-from-engine").failed(2, "MixtralForCausalLM", "--from-engine")
    script = "import dgprecompile as d, sys; d.plan(sys.argv[1], gpu='h200')"
    done = run(paired_python(mixtral.engine), "-c", script, mixtral.folder / "model")
    assert "UnknownArchitectureError" in done.err


def test_a_kept_result_travels_and_goes_by_the_variables(mixtral):
    python, archive = paired_python(mixtral.engine), mixtral.folder / "archive"
    cli("export", archive, "--cache-dir", mixtral.cache, python=python).ok()
    cli("import", archive, "--cache-dir", mixtral.folder / "copy", python=python).ok()
    hurried = {"cache": "copy", "DGPRECOMPILE_REHEARSAL_TIMEOUT": 1}
    assert mixtral.command("bake", **hurried).ok().json["compiled"] == 0
    mixtral.command("plan", **hurried, **{f"{mixtral.engine.upper()}_USE_DEEP_GEMM": 1}).failed(1, "limit of 1 seconds")


@pytest.mark.parametrize("kept_in", ["cache", "store"])
def test_the_plugin_loads_from_a_kept_result(kept_in, mixtral, dry, tmp_path):
    if mixtral.engine != "sglang":
        pytest.skip("the test's vLLM worker has no resolved flags to find a rehearsal by")
    env = {**dry(), **OFFLINE, "DGPRECOMPILE": 1, "DGPRECOMPILE_MAX_M": 16, "SGLANG_DG_CACHE_DIR": mixtral.cache}
    if kept_in == "store":
        mixtral.command("bake", "--remote", tmp_path / "store").ok()
        env |= {"SGLANG_DG_CACHE_DIR": tmp_path / "empty", "DGPRECOMPILE_REMOTE": tmp_path / "store"}
    run(paired_python("sglang"), "-m", "tests.programs.plugin", "sglang", mixtral.folder, "healthy", env=env).ok()
    loaded = json.loads((mixtral.folder / "healthy" / "rank-0.json").read_text())["loaded"]
    assert {entry.name for entry in entries(mixtral.cache)} <= set(loaded)
    shutil.rmtree(mixtral.folder / "healthy")


@pytest.mark.parametrize(
    ("engine", "flags", "gpu", "kinds"),
    [
        (
            "sglang",
            "--tp 8 --dp 8 --enable-dp-attention --moe-a2a-backend deepep --speculative-algorithm EAGLE"
            " --attention-backend triton --chunked-prefill-size 8192 --max-running-requests 64",
            "h200",
            {("normal", 1), ("contiguous", 32), ("masked", 32)},
        ),
        (  # the last rank has one expert fewer
            "vllm",
            "-dp 3 -pp 2 --enable-expert-parallel --moe-backend deep_gemm --attention-backend TRITON_MLA"
            " --max-num-batched-tokens 512 --max-num-seqs 8",
            "h200",
            {("normal", 1), ("contiguous", 86), ("contiguous", 85)},
        ),
        (  # across two hosts of a rack, which vLLM tells by their CPU
            "vllm",
            "-dp 16 --enable-expert-parallel --all2all-backend flashinfer_nvlink_one_sided --kv-cache-dtype fp8"
            " --enable-eplb --max-num-batched-tokens 512 --max-num-seqs 8",
            "gb300",
            {("normal", 1)},
        ),
    ],
    ids=["sglang", "vllm", "vllm-rack"],
)
def test_the_rules_reach_what_the_engine_calls(engine, flags, gpu, kinds, tmp_path):
    python, where = engine_python(engine), ["--cache-dir", tmp_path / "jit"]
    row = {"engine": engine, "model": write(tmp_path, SHORT_V3).name, "gpu": gpu, "argv": flags.split()}
    (tmp_path / "rows").write_text(json.dumps(row))
    assert (
        run(python, "-m", "scripts.check_rules", tmp_path / "rows", *where, env=OFFLINE).ok().out.endswith("1 agreed\n")
    )
    options = ["--model", tmp_path / "model", *flags.split(), f"--gpu={gpu}", "--from-engine", "--json", *where]
    made = cli("plan", *options, python=python, env=OFFLINE).ok().json
    assert {(s["kind"], s["groups"]) for s in made["shapes"] if s["source"] == "rules+engine"} == kinds


@pytest.mark.parametrize(
    ("engine", "flags", "kernels"),
    [
        (
            "sglang",
            "--enable-lora --max-lora-rank 8 --lora-target-modules qkv_proj --lora-paths a=/absent"
            " --mm-attention-backend triton_attn --chunked-prefill-size 256 --max-running-requests 4",
            "lora_shrink bitmask apply_rotary_pos_emb_native",
        ),
        (
            "vllm",
            "--enable-lora --enforce-eager --max-num-batched-tokens 256 --max-num-seqs 4 --max-model-len 256 -tp 2",
            "lora_shrink bitmask",
        ),
    ],
    ids=["sglang", "vllm"],
)
def test_adapters_images_and_grammars_are_rehearsed_together(engine, flags, kernels, tmp_path):
    options = ["--model", write(tmp_path, TOY_VISION), *LIGHT[engine], *flags.split(), "--gpu=h200", "--max-m=1"]
    env = {**OFFLINE, "HOME": tmp_path, "DGPRECOMPILE_BUILD_TIMEOUT": 0, "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": 0}
    given = {"python": engine_python(engine), "env": env}
    gaps = cli("bake", "--all-jits", "--allow-partial", "--json", *options, **given).ok().json["gaps"]
    assert all("stopped after 0 s" in gap for gap in gaps)
    assert [kernel for kernel in kernels.split() if not any(kernel in gap for gap in gaps)] == []
    if engine == "vllm":  # SGLang keeps this tower in BF16
        shapes = cli("plan", "--from-engine", "--json", *options, **given).ok().json["shapes"]
        assert 1024 in {shape["k"] for shape in shapes}, "the tower's merger"
        assert ranks_rehearsed(tmp_path) == 2


def test_a_hybrid_model_with_drafts_gets_through_grammars_and_asks_for_each_count_of_chunks(tmp_path):
    """Its kernel has a variant for up to 32 chunks, up to 128, and more. A short prompt is one chunk."""
    flags = "--speculative-algorithm NEXTN --linear-attn-prefill-backend triton --disable-radix-cache"
    flags += " --disable-custom-all-reduce"  # whose set-up needs two real builds
    flags += " --tp 2 --chunked-prefill-size 512 --max-running-requests 130 --gpu=h200 --max-m=1"
    options = ["--all-jits", "--allow-partial", "--json", "--model", write(tmp_path, TOY_HYBRID), *LIGHT["sglang"]]
    env = {**OFFLINE, "HOME": tmp_path, "DGPRECOMPILE_BUILD_TIMEOUT": 0}
    done = cli("bake", *options, *flags.split(), python=engine_python("sglang"), env=env).ok().json
    assert [gap for gap in done["gaps"] if "stopped after 0 s" not in gap] == []
    [inventory] = tmp_path.rglob("jits/*.json")
    assert inventory.read_text().count("chunk_gated_delta_rule_fwd_kernel_h_blockdim64: stopped") == 3
    assert ranks_rehearsed(tmp_path) == 2


@pytest.mark.stack
@pytest.mark.parametrize("gpu", ["h200", "b200"])
def test_the_indexer_is_planned_as_this_vllm_calls_it(gpu, tmp_path):
    options = ["--model=deepseek-ai/DeepSeek-V3.2", "-tp=8", "--max-m=8", f"--gpu={gpu}", "--kernels", "--json"]
    made = cli("plan", *options, "--cache-dir", tmp_path, python=paired_python("vllm")).ok().json
    usual = "vllm" if gpu == "h200" else "vllm-bf16"
    assert {s["style"] for s in made["shapes"] if "logits" in s["kind"]} == {"vllm-older" if jit() == "old" else usual}


@pytest.mark.parametrize(("limit", "value"), [("TIMEOUT", "1"), ("MEMORY", "30MiB")])
def test_a_rehearsal_that_stops_is_never_called_complete(limit, value, tmp_path):
    options = ["--model", write(tmp_path, TOY), "--from-engine", *TINY[1:], "--cache-dir", tmp_path / "jit", "--json"]
    given = {"python": engine_python("vllm"), "env": {f"DGPRECOMPILE_REHEARSAL_{limit}": value}}
    done = cli("bake", *options, **given).failed(1, "failed while", f"DGPRECOMPILE_REHEARSAL_{limit} sets that")
    assert done.json["compiled"] == len(entries(tmp_path / "jit")) > 0, "the rules' plan is still baked"
    [log] = (tmp_path / "jit" / "dgprecompile" / "rehearsals").iterdir()
    assert log.suffix == ".log" and str(log) in done.json["error"]
    if limit == "TIMEOUT":
        assert cli("verify", *options, **given).failed(1).json["missing"] == 0


def test_the_engines_refusal_is_given_in_its_words(tmp_path):
    options = ["--model", write(tmp_path, TOY_MIXTRAL), "--max-model-len=4096", "--gpu=h200"]
    done = cli("plan", *options, "--cache-dir", tmp_path / "jit", python=engine_python("vllm"))
    done.failed(2, "refuses these flags", "greater than the derived max_model_len")


def test_without_the_engine_the_user_is_told(tmp_path):
    model = write(tmp_path, TOY_MIXTRAL)
    cli("plan", "--model", model, "--from-engine").failed(3, "SGLang is not installed")
    cli("plan", "--model", model).failed(2, "MixtralForCausalLM")
