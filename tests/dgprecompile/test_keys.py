"""A pod finds the bake that CI made, and no bake stands for a server with other kernels."""

import json
from dataclasses import replace
from fnmatch import filter as matching

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dgprecompile import InputError
from dgprecompile.cache.inventories import INVENTORIES, Inventory
from dgprecompile.cache.rehearsals import REHEARSALS
from dgprecompile.core.gpus import KNOWN
from dgprecompile.core.rehearsal import Rehearsal
from dgprecompile.engines import ENGINES
from dgprecompile.engines.given_flags import defaults_of
from dgprecompile.pipeline.nearest import differences, nearest
from dgprecompile.pipeline.rehearsing import request_for
from dgprecompile.planning.planner import plan
from dgprecompile.rehearsal import driver
from tests.dgprecompile.configs import TOY, write

QWEN = "Qwen/Qwen3-32B-FP8"


def planned(engine, flags="", gpu="h200", model=QWEN, **env):
    return plan(model, flags, engine=engine, gpu=gpu, env=env, all_jits=True)


def request(*arguments, **keywords):
    return request_for(planned(*arguments, **keywords))


def key(*arguments, **keywords):
    return request(*arguments, **keywords).key_for_other_jits


@pytest.mark.parametrize(
    ("engine", "ways"),
    [
        ("sglang", "--tp 4 | --tp-size=4 | --tensor-parallel-size 4 | --tensor-p 4 | --tp 2 --tp 4"),
        ("sglang", "--mem-fraction-static 0.8 | --mem-frac .80 | --mem-fraction-static=0.80 --random-seed 1"),
        ("sglang", " | --tp 1 --dtype auto --kv-cache-dtype auto | --dtype bfloat16 | --chunked-prefill-size 8192"),
        (
            "sglang",
            " | --stream-interval 5 --port 1 --enable-metrics --log-level debug --load-format dummy",
        ),
        ("vllm", "-tp 4 | --tp 4 | --tensor_parallel_size=4 | -tp 4 -dp 1 -pp 1 -O2 --seed 7 --stream-interval 2"),
        ("vllm", "--no-enable-prefix-caching | --disable-prefix-caching"),
        ("vllm", " | --enable-prefix-caching --enable-chunked-prefill --no-enforce-eager --disable-expert-parallel"),
        ("vllm", " | --jit-monitor-mode error | --max-num-seqs 1024 | --max-num-batched-tokens 8K --disable-log-stats"),
        ("vllm", "--max-model-len 8k | --max-model-len 8000"),
        ("vllm", "-O3 | --optimization-level 3 | -O 3"),
        ("vllm", """-cc '{"a": 1, "b": 2}' | --compilation-config='{"b":2,"a":1}' | -cc.b=2 -cc.a 1"""),
    ],
)
def test_ways_of_writing_one_server(engine, ways, tmp_path):
    model = write(tmp_path, TOY, max_position_embeddings=4096, num_attention_heads=8, num_key_value_heads=4)
    assert len({key(engine, flags, model=model) for flags in ways.split("|")}) == 1


@pytest.mark.parametrize(
    ("engine", "ways"),
    [
        ("sglang", " | --tp 2 | --chunked-prefill-size 16384 | --dtype float16 | --page-size 64 | --max-host-loras 9"),
        ("sglang", " | --brand-new | --brand-new 1 | --brand-new 2 | --new-log-port 1 | --attention-backend triton"),
        ("vllm", " | --no-enable-prefix-caching | --enforce-eager | --disable-sliding-window | --max-num-seqs 256"),
        ("vllm", " | -O3 | -cc.mode=0 | -cc.mode=1 | --block-size 32 | --kv-cache-dtype fp8"),
    ],
)
def test_other_servers(engine, ways):
    assert len({key(engine, flags) for flags in ways.split("|")}) == len(ways.split("|"))


def test_a_default_that_the_engine_would_lower_stays_in_the_key():
    short = "--max-num-seqs 2 --max-model-len 128"
    assert key("vllm", short) != key("vllm", f"{short} --max-num-batched-tokens 8192")


def test_a_later_release_may_have_other_defaults():
    flags = ENGINES["sglang"].flags()
    found = [defaults_of(flags, version).get("--max-prefill-tokens") for version in ("0.5.23.post1", "1.0.1")]
    assert found == [16384, None] and defaults_of(flags, "0.5.20")["--tp-size"] == 1
    assert defaults_of(flags, "1.1.0") == defaults_of(flags, "0.0.0.dev1") == {}


@pytest.mark.parametrize("engine", ENGINES)
@settings(max_examples=10)
@given(data=st.data())
def test_order_spelling_and_defaults_never_count(engine, data):
    known = ENGINES[engine].flags.known()
    usual = [f"{name}={value}" for name, value in known.defaults[""].items() if known.values[name] == "one"]
    size = data.draw(st.sampled_from(["--tp", "-tp", "--tensor-parallel-size"]))
    words = [word for word in data.draw(st.lists(st.sampled_from(usual), max_size=8)) if "-size=1" not in word]
    assert key(engine, data.draw(st.permutations([*words, f"{size}=2"]))) == key(engine, "--tp 2")


@pytest.mark.parametrize("engine", ENGINES)
def test_a_config_file_counts_as_its_flags(engine, tmp_path):
    (tmp_path / "server.yaml").write_text("tensor-parallel-size: 2\nport: 1\nload-format: gguf\n")
    made = planned(engine, f"--config {tmp_path}/server.yaml")
    assert request_for(made).key == request(engine, "--tp 2").key and "leave out --load-format" in str(made.gaps)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("service", ["TRITON", "SGLANG", "VLLM", "SGLANG_ROUTER", "FLASHINFER"])
def test_the_variables_of_a_service(engine, service):
    endings = "SERVICE_HOST SERVICE_PORT SERVICE_PORT_HTTP PORT PORT_8000_TCP PORT_8000_TCP_PROTO PORT_53_UDP_ADDR"
    assert key(engine, **{f"{service}_{ending}": "tcp://10.0.0.1:8000" for ending in endings.split()}) == key(engine)


@pytest.mark.parametrize(
    ("engine", "name", "value", "counts"),
    [
        ("sglang", "SGLANG_CRASH_ON_JIT_COMPILE", "1", False),
        ("sglang", "FLASHINFER_DISABLE_JIT", "1", False),
        ("vllm", "FLASHINFER_DISABLE_JIT", "1", False),
        ("vllm", "VLLM_LOGGING_LEVEL", "DEBUG", False),
        ("vllm", "TRITON_CACHE_DIR", "relative", False),
        ("sglang", "SGLANG_BRAND_NEW", "/a/path", True),
        ("sglang", "SGLANG_OPT_USE_INKLING_FUSED_LOG_TAU", "1", True),
        ("sglang", "SGLANG_DSA_MQA_LOGITS_FREE_MEM_FRACTION", "0.5", True),
        ("vllm", "VLLM_KV_CACHE_LAYOUT", "HND_2", True),
        ("vllm", "FLASHINFER_KDA_AFFINE_FUSED_EPILOGUE", "1", True),
        ("vllm", "TRITON_BRAND_NEW", "1", True),
    ],
)
def test_a_variable_is_in_the_key_just_if_the_engine_gets_it(engine, name, value, counts):
    made = request(engine, **{name: value})
    assert (made.key_for_other_jits != key(engine), driver._is_passed_on(made.table, name, value)) == (counts, counts)


def test_no_other_variable_is_in_the_key():
    assert key("sglang", NCCL_DEBUG="INFO", VLLM_USE_DEEP_GEMM="0", DG_SERVICE_HOST="a") == key("sglang")


def test_tuned_configs_count_by_what_they_hold(tmp_path):
    for folder, text in ("a", "{}"), ("b", "{}"), ("c", "[]"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "E=8.json").write_text(text)
    a, b, c = (key("vllm", VLLM_TUNED_CONFIG_FOLDER=tmp_path / folder) for folder in "abc")
    assert a == b != c
    assert "its folder is not here" in planned("vllm", VLLM_TUNED_CONFIG_FOLDER=tmp_path / "none").gaps[0]


@pytest.mark.parametrize(
    ("engine", "name", "gib", "same"),
    [
        ("sglang", "b200", 179, True),
        ("vllm", "b200", 179, True),
        ("sglang", "h100", 93, False),
        ("vllm", "h100", 93, True),
    ],
)
def test_only_the_side_of_a_memory_threshold_counts(engine, name, gib, same):
    assert (key(engine, gpu=replace(KNOWN[name], memory_gib=gib)) == key(engine, gpu=name)) == same


def test_without_deep_gemm_no_key_depends_on_it():
    assert key("sglang", gpu="sm80:108", DG_JIT_WITH_LINEINFO=1) == key("sglang", gpu="a100") != key("sglang", gpu="l4")
    assert not any("deep_gemm" in name for name in request("sglang", gpu="a100").inputs)
    assert key("sglang", DG_JIT_WITH_LINEINFO=1) != key("sglang")


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("sglang", "--speculative-algorithm EAGLE3 --speculative-draft-model-path {}"),
        ("vllm", "-sc.model {} -sc.num_speculative_tokens 2"),
    ],
)
def test_a_draft_model_counts_by_its_config(engine, flags, tmp_path):
    keys = []
    for place, layers in ("ci", 1), ("pod", 1), ("other", 2):
        (tmp_path / place).mkdir()
        keys.append(key(engine, flags.format(write(tmp_path / place, TOY, num_hidden_layers=layers))))
    assert keys[0] == keys[1] != keys[2]


def test_what_differs_from_the_nearest_bake_is_named(tmp_path):
    def kept(*arguments, **keywords):
        return Inventory(
            "0" * 32, "sglang", "", {}, inputs=request("sglang", *arguments, **keywords).inputs_for_other_jits
        )

    wanted = request("sglang", "--tp-size 4 --page-size 64", TRITON_BRAND_NEW=1).inputs_for_other_jits
    other_model = kept("--tp 4 --page-size 64", model="deepseek-ai/DeepSeek-V3", TRITON_BRAND_NEW=1)
    assert differences(wanted, nearest(wanted, [kept("--tp 2", gpu="b200"), other_model, kept("--tp 4")])) == [
        "--page-size: 64 here, none in the bake",
        "TRITON_BRAND_NEW: 1 here, none in the bake",
    ]
    assert (
        "an earlier dgprecompile" in differences(wanted, nearest(wanted, [other_model, replace(kept(), inputs={})]))[0]
    )


def test_the_records_hold_their_inputs_and_no_secret():
    made = request("sglang", "--brand-new hunter2 --api-key hunter3", SGLANG_NEW_TOKEN="hunter4")
    rehearsal = Rehearsal(made.key, "0" * 16, (), (), inputs=made.inputs)
    inventory = Inventory(made.key_for_other_jits, "sglang", "", {}, inputs=made.inputs_for_other_jits)
    for kind, record in (REHEARSALS, rehearsal), (INVENTORIES, inventory):
        assert kind.decode(data := kind.encode(record)) == record
        assert b"--brand-new" in data and b"SGLANG_NEW_TOKEN" in data and b"hunter" not in data


@pytest.mark.parametrize(
    ("engine", "flags", "phrase"),
    [
        ("sglang", "--enable-hicache --hicache-ratio 3", "leave out --enable-hierarchical-cache"),
        ("sglang", "--enable-lmcache", "leave out --enable-lmcache"),
        ("sglang", "--init-expert-location /etc/placement.pt", "placement of the experts"),
        ("sglang", "--attention-backend $BACKEND", "its value is not known"),
        ("sglang", "--dllm-algorithm-config absent.yaml", "its file is not here"),
        ("vllm", "--kv-offloading-size 8 --kv-offloading-backend native", "leave out --kv-offloading-size"),
        ("vllm", "--load-format gguf", "only the weights show"),
    ],
)
def test_what_is_left_out_is_a_gap_and_needs_no_other_bake(engine, flags, phrase):
    made = planned(engine, flags)
    assert [phrase in line for line in made.not_covered] == [True]
    assert (request_for(made).words, request_for(made).key) == ([], request(engine).key)
    assert plan(QWEN, flags, engine=engine, gpu="h200").not_covered == (), "DeepGEMM's kernels are all there"


def test_what_is_switched_off_is_no_gap():
    assert planned("sglang", "--init-expert-location trivial --elastic-ep-backend none").not_covered == ()
    assert planned("vllm", "--no-enable-elastic-ep --load-format auto", TRITON_ALWAYS_COMPILE=0).not_covered == ()
    assert "TRITON_ALWAYS_COMPILE" in planned("vllm", TRITON_ALWAYS_COMPILE=1).not_covered[0]


@pytest.mark.parametrize(("engine", "flags"), [("sglang", "--base-gpu-id 2"), ("vllm", "--device-ids 2")])
def test_graphs_for_a_gpu_of_another_index_are_left_to_the_server(engine, flags):
    made = planned(engine, flags)
    [line] = set(made.left_to_server) - set(planned(engine).left_to_server)
    assert line.startswith("torch_compile: ") and made.gaps == () and request_for(made).key == request(engine).key


@pytest.mark.parametrize(
    ("engine", "flags", "gpu", "devices"),
    [
        ("sglang", "--tp 4 --dp 4 --enable-dp-attention", "h200", 4),
        ("sglang", "--tp 2 --dp 2", "h200", 4),
        ("vllm", "-tp 8 -pp 2", "h200", 8),
        ("vllm", "-dp 8", "gb200", 4),
    ],
)
def test_graphs_of_several_gpus_are_stored_only_when_asked_for(engine, flags, gpu, devices):
    usual, asked = (
        request(engine, flags, gpu),
        request_for(plan(QWEN, flags, engine=engine, gpu=gpu, multi_gpu_graphs=True)),
    )
    assert "--multi-gpu-graphs" in usual.graphs.withheld and asked.graphs[:2] == (None, devices)
    assert usual.key == asked.key and usual.key_for_other_jits != asked.key_for_other_jits
    assert request(engine, gpu=gpu).graphs[:2] == (None, 1)


def test_no_graph_is_stored_for_a_gpu_with_no_known_name():
    assert "name" in request("vllm", gpu="sm90:100").graphs.withheld


@pytest.mark.parametrize("engine", ENGINES)
def test_every_row_names_flags_that_the_engine_has(engine):
    known, rows = ENGINES[engine].flags.known(), ENGINES[engine].part("settings").TABLE.rows
    globs = [name.partition("=")[0] for row in rows for name in row.names.split() if name.startswith("-")]
    assert [glob for glob in globs if not matching(known.values.keys() - known.same.keys(), glob)] == []
    read = {spelling for flag in ENGINES[engine].flags.table().values() for spelling in flag.spellings}
    left_out = {name for glob in globs for name in matching(read, glob)}
    assert left_out <= {"--revision", "--speculative-draft-model-path", "--speculative-draft-model-revision"}


@pytest.fixture
def adapter(tmp_path):
    def made(name, rank, *targets):
        (tmp_path / name).mkdir()
        config = {"r": rank, "target_modules": targets, "lora_alpha": len(name)}
        (tmp_path / name / "adapter_config.json").write_text(json.dumps(config))
        return tmp_path / name

    return made


def test_an_adapter_counts_by_its_rank_and_targets(adapter):
    ci, pod, wider = (
        adapter("ci", 8, "v_proj", "q_proj"),
        adapter("pod", 8, "q_proj", "v_proj"),
        adapter("w", 16, "o_proj"),
    )
    as_json = json.dumps({"lora_name": "a", "lora_path": str(pod)})
    assert key("sglang", f"--lora-paths {ci}") == key("sglang", ["--lora-paths", f"b={pod}", as_json])
    assert len({key("sglang", flags) for flags in ("", f"--lora-paths {ci}", f"--lora-paths {ci} {wider}")}) == 3
    assert request("sglang", f"--lora-paths {ci} {wider}").adapters == (
        {"r": 16, "target_modules": ["o_proj"]},
        {"r": 8, "target_modules": ["q_proj", "v_proj"]},
    )
    with pytest.raises(InputError, match="lacks a rank or targets"):
        planned("sglang", f"--lora-paths {adapter('bad', None)}")


def test_an_adapter_out_of_reach_needs_the_flags_to_stand_for_it(adapter):
    def is_missed(*arguments):
        return any("/absent, whose adapter_config.json is out of reach" in gap for gap in planned(*arguments).gaps)

    fixed, here = "--max-lora-rank 8 --lora-target-modules all", adapter("here", 4, "q_proj")
    assert is_missed("sglang", "--lora-paths a=/absent --max-lora-rank 8")
    assert not is_missed("sglang", f"--lora-paths a=/absent {fixed}")
    assert key("sglang", f"--lora-paths /absent {fixed}") == key("sglang", f"--lora-paths {here} {fixed}")
    assert not is_missed("vllm", "--enable-lora --lora-modules a=/absent"), "vLLM has defaults for both"
    assert request("vllm", "--enable-lora").adapters == ({"r": 16, "target_modules": ["all"]},)
