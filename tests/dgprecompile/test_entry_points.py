"""Engines that are started from Python, or by a command that is no server."""

import sys

import pytest

from dgprecompile import InputError, plan
from tests.dgprecompile.in_process import main

pytestmark = pytest.mark.quick

V3 = "deepseek-ai/DeepSeek-V3"


def served(engine, flags):
    return plan(V3, flags, engine=engine, gpu="h200").shapes


def test_keywords_have_the_defaults_of_their_class():
    made = plan(V3, gpu="h200", tensor_parallel_size=8, enforce_eager=True, enable_lora=False, quantization=None)
    assert (made.engine, made.gaps) == ("vllm", ())
    assert made.shapes == served("vllm", "-tp 8 --max-num-batched-tokens 16384") != served("vllm", "-tp 8")
    keywords = {"model_path": V3, "tp_size": 8, "dp_size": 8, "enable_dp_attention": True, "disable_cuda_graph": False}
    made = plan(flags=keywords, gpu="h200")
    assert (made.engine, made.gaps) == ("sglang", ())
    assert made.shapes == served("sglang", "--tp 8 --dp 8 --enable-dp-attention")


@pytest.mark.parametrize(
    ("keywords", "phrase"),
    [
        ({"tensor_paralel_size": 8}, "Did you mean --tensor-parallel-size"),
        ({"hf_overrides": lambda config: config}, "is a function"),
        ({"flags": "-tp 8", "max_num_seqs": 4}, "both flags and the keyword max_num_seqs"),
        ({"enable_chunked_prefill": False}, "Give max_model_len"),
    ],
)
def test_bad_keywords(keywords, phrase):
    with pytest.raises(InputError, match=phrase):
        plan(V3, engine="vllm", gpu="h200", **keywords)


@pytest.mark.parametrize(
    ("command", "sizes"),
    [
        (f"vllm run-batch -i in.jsonl -o out.jsonl --model {V3} -tp 8", "2048 --max-num-seqs 128"),
        (f"python -m vllm.entrypoints.openai.run_batch -i a -o b --model {V3} -tp 8", "2048 --max-num-seqs 128"),
        (f"vllm bench latency --model {V3} -tp 8 --input-len 32 --batch-size 8", "16384"),
        (f"vllm bench throughput --model {V3} -tp 8 --async-engine --num-prompts 9", "8192"),
        (f"vllm bench throughput --model {V3} -tp 8 --max-num-seqs 2 --max-model-len 512", "1024 --max-num-seqs 2"),
        (f"trl vllm-serve --model {V3} --tensor_parallel_size 8 --enforce_eager True", "16384"),
    ],
)
def test_other_commands(command, sizes):
    made = plan(command=command, gpu="h200")
    assert (made.shapes, made.gaps) == (served("vllm", f"-tp 8 --max-num-batched-tokens {sizes}"), ())


def test_a_client_is_no_server():
    with pytest.raises(InputError, match="starts no server"):
        plan(command=f"vllm bench serve --model {V3}", gpu="h200")


def test_run_says_that_it_does_not_know_a_programs_flags():
    words = ["run", "--dry-run", "--json", "--engine=vllm", "--gpu=h200", "--model", V3]
    assert "planned for TP 1" in main(*words, "--", sys.executable, "batch.py").ok().err
    told = main(*words, "--flags=-tp 8", "--", sys.executable, "batch.py").ok()
    assert told.json["deployments"][0]["deployment"] == f"vllm: {V3} --tp 8 --max-num-batched-tokens 16384"
    assert "TP 1" not in told.err
