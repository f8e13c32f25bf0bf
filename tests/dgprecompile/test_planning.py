import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgprecompile import InputError, plan
from dgprecompile.engines import ENGINES
from dgprecompile.engines.flag_reader import parse_flags
from dgprecompile.models.builtin import BUILT_IN
from dgprecompile.pipeline.folders import open_cache
from dgprecompile.planning import mlists
from dgprecompile.planning.fleet import read_fleets
from tests.dgprecompile.configs import BLOCK_FP8, DEEPEP, TOY, V3, found, write
from tests.support import ROOT, jit
from warmup import Shape

pytestmark = pytest.mark.quick

DEEPSEEK, V32, V4 = (f"deepseek-ai/DeepSeek-{version}" for version in ("V3", "V3.2", "V4-Flash"))
ATTENTION = {"normal:2112x7168", "normal:3072x1536", "normal:4096x512", "normal:7168x2048"}
MLP, SHARED = {"normal:4608x7168", "normal:7168x2304"}, {"normal:512x7168", "normal:7168x256"}
VLLM_EP = "-dp 8 --enable-expert-parallel --all2all-backend"


def sglang(model, flags, gpu="h200", **options):
    return plan(model, flags, engine="sglang", gpu=gpu, **options)


def vllm(model, flags, gpu="h200", **options):
    return plan(model, flags, engine="vllm", gpu=gpu, **options)


def tops(made):
    return {str(shape): ms.last for shape, ms in made.requests.items()}


@pytest.mark.parametrize(
    ("chunk", "top"), [(1, 16384), (8192, 16384), (8193, 16386), (100000, 131072), (-1, 65536), (0, 65536)]
)
def test_full_m_list(chunk, top):
    assert list(mlists.sweep("full", chunk, overshoot=True)) == list(range(1, top + 1))


@pytest.mark.parametrize(
    ("chunk", "overshoot", "count", "top"),
    [
        (16384, True, 3072, 16384),
        (-1, True, 3072, 16384),
        (20000, True, 3583, 32736),
        (20000, False, 3185, 20000),
        (512, True, 1024, 1024),
    ],
)
def test_fast_m_list(chunk, overshoot, count, top):
    ms = mlists.sweep("fast", chunk, overshoot)
    assert (len(ms), ms.last) == (count, top)


@given(st.integers(1, 200000), st.sampled_from(mlists.MODES))
def test_max_m_is_the_top_of_every_list(max_m, mode):
    made = sglang(DEEPSEEK, DEEPEP, max_m=max_m, mode=mode)
    assert set(tops(made).values()) == {max_m}
    assert all(len(ms.multiples_of(128)) == max_m // 128 for ms in made.requests.values())


def test_deepseek_under_sglang():
    assert found(sglang(DEEPSEEK, "--tp 8")) == ATTENTION | MLP
    assert (
        found(sglang(DEEPSEEK, "--tp 8", "b200"))
        == found(sglang(DEEPSEEK, "--tp 8 --ep 8"))
        == ATTENTION | MLP | SHARED
    )


def test_m_ranges_reach_past_the_sweep():
    reach = tops(sglang(DEEPSEEK, f"{DEEPEP} --chunked-prefill-size 32768"))
    assert reach["normal:24576x1536"] == 16384  # the sweep, for a chunk of 4096 a rank
    assert reach["normal:4608x7168"] == 32768  # the gathered batch
    assert reach["normal:32768x512"] == 131072  # a cached prefix
    assert reach["contiguous:4096x7168x32"] == 32768 * 8 + 32 * 128


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (f"{DEEPEP} --deepep-mode normal", {"contiguous:4096x7168x32", "contiguous:7168x2048x32"}),
        (
            f"{DEEPEP} --deepep-mode=low_latency --ep-num-redundant-experts 32",
            {"masked:4096x7168x36", "masked:7168x2048x36"},
        ),
        (
            f"{DEEPEP} --deepep-mode low_latency --enforce-shared-experts-fusion",
            {"masked:4096x7168x33", "masked:7168x2048x33"},
        ),
        (f"{DEEPEP} --moe-runner-backend triton", set()),
    ],
)
def test_grouped_kinds(flags, expected):
    assert found(sglang(DEEPSEEK, flags), "contiguous", "masked") == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--tp-size=8 --dp-size=8 --enable-dp-attention --moe-a2a-backend=deepep",
        "--tensor-parallel-size 8 --attn-dp-size 8 --moe-a2a-backend deepep --ep-size 8 --pp 2",
        DEEPEP.replace(" ", "\xa0"),
        "-tp 8 --data_parallel_size 8 --enable-dp-attention --moe-a2a deepep",
    ],
)
def test_spellings_agree(flags):
    assert sglang(DEEPSEEK, flags).shapes == sglang(DEEPSEEK, DEEPEP).shapes


def test_flags_that_do_not_matter_are_listed_without_their_values():
    made = sglang(
        None,
        f"--api-key secret --model-path {DEEPSEEK} --cuda-graph-bs 1 2 4 --tp 8 --trust-remote-code --brand-new -5",
    )
    assert made.ignored_flags == ("--api-key", "--cuda-graph-bs", "--trust-remote-code", "--brand-new")
    assert found(made) == ATTENTION | MLP and "secret" not in str(made.to_json())


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_no_real_flag_is_taken_for_a_misspelling(engine):
    table = ENGINES[engine].flags.table()
    matter = {spelling for flag in table.values() for spelling in flag.spellings}
    others = sorted(ENGINES[engine].flags.real() - matter)
    assert len(others) > 300
    assert parse_flags(ENGINES[engine], [word for flag in others for word in (flag, "1")]).ignored == tuple(others)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--tp-szie 8", "Did you mean --tp-size"),
        ("--tpp 8", "Did you mean --tp"),
        ("--TP 8", "Did you mean --tp"),
        ("--enable-dp-atention", "Did you mean --enable-dp-attention"),
        ("--cache-dri x", "Did you mean --cache-dir"),
        ("--moe-a2a-backend deeep", "Did you mean deepep"),
        ("\u2014tp 8", "typographic dash"),
        ("--tp", "no value"),
        ("--tp 0", "at least 1"),
        ("--tp eight", "whole number"),
        ("--tp 8 8", "besides the model"),
        ("--tp 3", "heads"),
        ("--tp 32", "576 wide"),
        ("--tp 8 --dp 3 --enable-dp-attention", "multiple"),
        ("--tp 8 --ep 8 --ep-num-redundant-experts 3", "redundant"),
        ("--tp 8 --moe-dense-tp-size 2", "only 1"),
        ("--pp 100", "pipeline"),
        ("--deepep-config {", "cut off"),
    ],
)
def test_bad_flags(flags, phrase):
    with pytest.raises(InputError, match=phrase):
        sglang(DEEPSEEK, flags)


def test_flags_from_a_yaml_file(tmp_path):
    (tmp_path / "server.yaml").write_text(
        f"model-path: {DEEPSEEK}\ntp-size: 4\nport: 1\ndisable-shared-experts-fusion: true\n"
    )
    assert found(sglang(None, ["--config", tmp_path / "server.yaml", "--tp", 8])) == ATTENTION | MLP | SHARED


def test_overrides_change_the_config():
    assert "normal:2304x7168" in found(
        sglang(DEEPSEEK, ["--tp=8", '--json-model-override-args={"intermediate_size": 9216}'])
    )


def test_deepseek_under_vllm(monkeypatch):
    assert found(vllm(None, f"{DEEPSEEK} -tp 8")) == ATTENTION | MLP | SHARED
    low_latency = vllm(DEEPSEEK, f"{VLLM_EP} deepep_low_latency")
    assert found(low_latency, "masked", "contiguous") == {"masked:4096x7168x32", "masked:7168x2048x32"}
    assert [tops(low_latency)[shape] for shape in ("normal:36864x7168", "masked:4096x7168x32")] == [256, 2048]
    assert found(vllm(DEEPSEEK, f"{VLLM_EP} deepep_high_throughput"), "contiguous") == set()
    assert "contiguous:4096x7168x32 (psum, fitted alignment)" in found(
        vllm(DEEPSEEK, f"{VLLM_EP} deepep_high_throughput", "b200")
    )
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "1")
    assert found(vllm(DEEPSEEK, "-tp 8 --max-num-batched-tokens 4K"), "contiguous") == {
        f"contiguous:{weight}x256{layout}" for weight in ("512x7168", "7168x256") for layout in ("", " (psum)")
    }


@pytest.mark.parametrize(
    ("make", "model", "flags", "gpu", "expected"),
    [
        (sglang, DEEPSEEK, f"{DEEPEP} --enable-two-batch-overlap", "h200", "contiguous:7168x2048x32 (112 SMs)"),
        (
            sglang,
            DEEPSEEK,
            f"""{DEEPEP} --enable-two-batch-overlap --deepep-config '{{"normal_dispatch": {{"num_sms": 24}}}}'""",
            "h200",
            "normal:2112x7168 (108 SMs)",
        ),
        (sglang, DEEPSEEK, f"{DEEPEP} --enable-single-batch-overlap", "h200", "masked:7168x2048x32 (129 SMs)"),
        (sglang, DEEPSEEK, f"{DEEPEP} --enable-single-batch-overlap", "b200", "normal:4096x7168 (116 SMs)"),
        (
            sglang,
            DEEPSEEK,
            "--tp 8 --moe-runner-backend deep_gemm",
            "b200",
            "contiguous:512x7168x257 (fitted alignment)",
        ),
        (sglang, V32, "--tp 8", "h200", "normal:8192x1536 (72 SMs)"),
        (sglang, V32, "--tp 8 --pp 2", "h200", "logits:64x128 (131 SMs)"),
        (
            sglang,
            V32,
            "--tp 8 --speculative-algorithm EAGLE --speculative-num-draft-tokens 3",
            "b200",
            "paged_logits:64x128x3 (page 64)",
        ),
        (sglang, V4, DEEPEP, "b200", "fp4_masked:4096x4096x32"),
        (sglang, V4, "--tp 4", "b200", "einsum:1024x4096x2"),
        (sglang, V4, "--tp 8", "h200", "prenorm:24x16384"),
        (vllm, V4, "-tp 8", "h200", "einsum:1024x4096"),
        (vllm, V32, "-tp 8 --speculative-config.num_speculative_tokens 3", "h200", "paged_metadata:64x128x4 (page 64)"),
        (vllm, DEEPSEEK, f"{VLLM_EP} deepep_high_throughput --enable-dbo", "h200", "normal:2112x7168 (112 SMs)"),
    ],
)
def test_kernels_that_the_engines_own_warmups_skip(make, model, flags, gpu, expected):
    assert expected in found(make(model, flags, gpu))


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("SGLANG_USE_DEEPGEMM_BMM", "1", {"mla_bmm:512x128x16", "mla_bmm:128x512x16"}),
        ("SGLANG_OPT_BF16_FP32_GEMM_ALGO", "deep_gemm", {"bf16_normal:256x7168"}),
        ("SGLANG_SHARED_EXPERT_TP1", "true", {"normal:4096x7168"}),
    ],
)
def test_variables_that_change_the_calls(variable, value, expected, monkeypatch):
    before = found(sglang(DEEPSEEK, "--tp 8 --ep 8"))
    monkeypatch.setenv(variable, value)
    assert found(sglang(DEEPSEEK, "--tp 8 --ep 8")) - before == expected


def test_other_models(tmp_path):
    kimi = write(tmp_path, V3, n_routed_experts=384, num_attention_heads=64, first_k_dense_replace=1)
    assert found(sglang(kimi, "--tp 8")) >= SHARED | {"normal:1536x1536", "normal:7168x1024"}

    experts = {"n_routed_experts": 16, "n_shared_experts": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    glm = write(tmp_path, TOY, architectures=["Glm4MoeForCausalLM"], first_k_dense_replace=1, **experts)
    assert found(sglang(glm, "--moe-runner-backend deep_gemm"), "masked") == {"masked:512x512x17", "masked:512x256x17"}
    assert "normal:512x256" in found(sglang(glm, "--tp 2 --moe-a2a-backend deepep"))

    bf16 = write(tmp_path, BUILT_IN["Qwen/Qwen3-235B-A22B-FP8"], quantization_config=None)
    assert "bf16_contiguous:384x4096x128" in found(sglang(bf16, "--tp 8 --moe-runner-backend deep_gemm"))

    narrow = write(tmp_path, TOY, quantization_config={**BLOCK_FP8, "weight_block_size": [32, 32]})
    assert found(sglang(narrow, "")) == {"block32:1024x512", "block32:512x512"}


def test_what_remains_is_listed():
    assert any("FP4 on Hopper" in line for line in sglang(V4, DEEPEP).not_covered)
    assert sglang(DEEPSEEK, "--tp 8 --moe-a2a-backend megamoe").not_covered == ("the MegaMoE kernel",)


def test_num_sms_adds_to_the_whole_gpu():
    assert found(plan(shapes=["normal:256x512"], num_sms=[64], gpu="h20")) == {
        "normal:256x512",
        "normal:256x512 (64 SMs)",
    }
    with pytest.raises(InputError, match=r"expected 2\.\.78"):
        plan(shapes=["normal:256x512"], num_sms=[100], gpu="h20")


@pytest.mark.parametrize(
    "shape",
    [
        "normal:256",
        "dense:256x512",
        "normal:256x512x2",
        "masked:0x512x2",
        "normal:250x512",
        "fp4_masked:256x512x2",
        "recorded:8x8",
    ],
)
def test_bad_shapes(shape):
    with pytest.raises(InputError):
        plan(shapes=[shape], gpu="h200")


def test_a_budget_marks_but_never_shrinks():
    made = plan(shapes=[Shape("normal", 7168, 2048)], gpu="h200")
    [tight], [free] = made.to_json(20 << 20)["shapes"], made.to_json()["shapes"]
    m = tight.pop("loadable_max_m")
    assert made.load_bytes(made.shapes[0].shape, m) <= 20 << 20 < made.load_bytes(made.shapes[0].shape, m + 1)
    assert (free.pop("loadable_max_m"), free) == (16384, tight)


@pytest.mark.stack
def test_the_cache_folder_is_the_one_that_the_engine_reads(monkeypatch):
    def cache_folder(engine):
        return str(open_cache(None, engine).root)

    monkeypatch.setenv("HOME", "/h")
    assert cache_folder("sglang") == ("/h/.cache/deep_gemm" if jit() == "old" else "/h/.cache/sglang/deep_gemm")
    assert cache_folder("vllm") == "/h/.cache/vllm/deep_gemm"
    monkeypatch.setenv("DG_JIT_CACHE_DIR", "/own")
    assert (cache_folder("vllm"), cache_folder("sglang").startswith("/h/")) == ("/own", True)
    monkeypatch.setenv("SGLANG_DG_CACHE_DIR", "/sglang")
    assert cache_folder("sglang") == "/sglang"


def test_the_example_fleet():
    plans = read_fleets([ROOT / "scripts" / "deployments.toml"], {}).plans
    assert [made.gpu.name for made in plans] == ["h200", "b200", "h100"]
    assert plans[0].shapes == sglang(DEEPSEEK, DEEPEP).shapes


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("model = 'x'", "lists no deployments"),
        ("[[deployment]\n", "not valid TOML"),
        ("[[deployment]]\nflag = 'x'", "deployment 1: .* Did you mean flags"),
        ("[[deployment]]\nmax_m = '8'", "expected a whole number"),
        ("format = 2\n[[deployment]]", "Upgrade"),
    ],
)
def test_bad_fleets(text, phrase, tmp_path):
    (tmp_path / "fleet.toml").write_text(text)
    with pytest.raises(InputError, match=phrase):
        read_fleets([tmp_path / "fleet.toml"], {})
