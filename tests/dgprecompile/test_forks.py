"""A server's forks hold up neither it, nor its compilers, nor its peers."""

import fcntl
import sys

import psutil
import pytest

from tests.dgprecompile.test_launch import make_nodes, ranks, result_of
from tests.dgprecompile.test_waiting import until
from tests.support import entries, fake_nvcc, run


def stuck_nvcc(node):
    fake_nvcc(node, f"sh -c 'echo $$ >>{node}/compilers; exec sleep 100'")


def runs(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_the_bake_ends(node):
    compilers = (node / "compilers").read_text().split()
    until(lambda: not any(map(runs, compilers)) and not any((node / "jit/dgprecompile/staging").iterdir()))
    with (node / "jit/dgprecompile/lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_server_may_fork_at_any_moment_of_a_launch(dry, cache, tmp_path):
    before = len(entries(cache))
    [seen] = result_of(ranks("forks_workers", tmp_path, cache, env=dry()))
    assert len(entries(cache)) == before + 1
    assert seen == {
        "warm": {"compiled": 0, "opened": [], "living workers": 8},
        "cold": {"compiled": 1, "opened": [], "living workers": 8},
        "finish in a fork": "InputError",
    }


def test_a_killed_ranks_helper_keeps_nothing(dry, tmp_path):
    stuck_nvcc(node := make_nodes(tmp_path, 1)[0])
    outcomes = ranks("killed_with_a_helper", tmp_path, size=2, backend="gloo", env=dry())
    helper = psutil.Process(int((tmp_path / "helper").read_text()))
    try:
        assert outcomes[0] == {"died": 9} and "store is gone" in outcomes[1]["error"]
        assert_the_bake_ends(node)
        assert runs(helper.pid)
    finally:
        helper.kill()


def test_the_time_out_holds_with_no_process_group(dry, tmp_path):
    stuck_nvcc(node := make_nodes(tmp_path, 1)[0])
    [outcome] = ranks("bake_is_stuck", tmp_path, env=dry())
    assert outcome["error"].startswith("BakeError") and "gave up after 0.2 s" in outcome["error"]
    assert_the_bake_ends(node)


CALLS = """
import dgprecompile as d
plan = d.plan(shapes=["normal:256x512"], gpu="h200")
for call in (
    lambda: d.Launch(plan),
    lambda: d.warm_up(plan, meet=False),
    lambda: d.deep_gemm_execution_hook(1, 256, 512, 1, d.DeepGemmKernelType.GEMM_NT_F8F8BF16),
    lambda: d.Launch([plan]),
):
    try:
        call()
    except d.DgprecompileError as error:
        print(type(error).__name__, *str(error).split()[:3])
"""


@pytest.mark.parametrize(
    "first", ["", pytest.param("import sys; sys.modules['torch'] = None", marks=pytest.mark.quick)]
)
def test_a_launch_with_no_gpu_raises_our_error(first):
    done = run(sys.executable, "-c", first + CALLS, env={"CUDA_VISIBLE_DEVICES": ""}).ok()
    assert done.out.splitlines() == [*["SetupError found no GPU"] * 3, "InputError found a list;"]
