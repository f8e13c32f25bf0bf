"""Stubs that only certain models or flags reach, each with the part of vLLM that uses it."""

import pytest

from dgprecompile.core import gpus
from dgprecompile.dry_device.engine import engine_environment
from dgprecompile.engines import find_stack
from dgprecompile.host.processes import ChildProcesses
from scripts.live_server import OFFLINE
from tests.dgprecompile.configs import SHORT_V3, write
from tests.support import engine_python, program

KIMI = {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25", "text_config": SHORT_V3}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    with ChildProcesses() as children:
        dry = engine_environment(children, find_stack("sglang", gpus.parse("h200")))
        env = {**dry, **OFFLINE, "HOME": folder}
        return program("vllm_parts", write(folder, KIMI), python=engine_python("vllm"), env=env)


def test_kimi_needs_no_tokenizer_but_its_other_errors_are_kept(parts):
    assert parts["kimi"] == [["vision_chunk"], "a bad config"]


def test_vllms_own_all_reduce_is_on_where_a_node_with_nvlink_would_have_it(parts):
    on, off = [True] * 3, [False] * 3
    assert parts["links"] == {"one node": on, "three ranks": off, "two nodes": off, "multicast": True}


@pytest.mark.parametrize(
    ("backend", "rows"),
    [
        ("nixl", [4, 128]),  # each of this rank's experts has room for all that 4 ranks may send
        ("mooncake", [4, 128]),
        ("v2", [32]),  # vLLM rounds each rank's 5 tokens up to 8
        ("v2 expanded", [640]),  # each of those for 2 experts, and 127 rows of padding for each of the 4
    ],
)
def test_an_all_to_all_gives_the_experts_what_its_library_would(backend, rows, parts):
    assert parts[backend] == [[*rows, 2048], [*rows, 16]]
