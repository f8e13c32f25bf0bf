import json
import socket
import subprocess
import sys

import pytest

from symm_guard import SymmetricPool, SymmGuardError, nccl
from tests.support import environment, program, run


@pytest.mark.stack
def test_the_guard_leaves_an_active_pool_alone(device):
    assert program("guard", env=device) == {"untouched inside": True, "memory given back": True, "in force again": True}


def test_a_pool_of_one_rank_does_nothing():
    with SymmetricPool() as pool:
        buffer = pool.empty(4, 2)
        assert (buffer.shape, pool.find(buffer), tuple(pool.usage())) == ((4, 2), None, (0, 0, 0, 0))
    with pytest.raises(SymmGuardError, match="closed"):
        pool.empty(1)


@pytest.mark.stack
def test_the_allocator_builds_against_torchs_nccl():
    assert "libnccl.so" in nccl.loaded_library()
    assert "Allocator" in type(nccl.allocator()).__name__


def test_an_old_nccl_is_named(tmp_path):
    source = "int ncclGetVersion(int *version) { *version = 22105; return 0; }"
    run("cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libnccl.so", input=source).ok()
    with pytest.raises(SymmGuardError, match=r"found NCCL 2\.21 .* needs 2\.27"):
        nccl.open_library(str(tmp_path / "libnccl.so"))


@pytest.mark.gpu
def test_a_real_pool(tmp_path):
    for outcome in program("ranks", "pools:pool_features", "nccl", 2, 1, 60, tmp_path):
        assert "result" in outcome, outcome
        assert len(outcome["result"]) == 10 and all(outcome["result"].values()), outcome


@pytest.mark.gpu
def test_preflight_on_a_gpu():
    from tests.programs.ranks import ONE_GPU

    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {
            "WORLD_SIZE": 2,
            "LOCAL_WORLD_SIZE": 2,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": probe.getsockname()[1],
        }
    ranks = [
        subprocess.Popen(
            ["timeout", "-s", "KILL", "100", sys.executable, "-m", "symm_guard", "check", "--json"],
            env=environment({**ONE_GPU, **shared, "RANK": rank, "LOCAL_RANK": rank, "NCCL_HOSTID": f"rank-{rank}"}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    outputs = [rank.communicate() for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    report = json.loads(outputs[0][0].splitlines()[-1])
    assert [check["passed"] for check in report["checks"]] == [True] * 5
    assert [timing["elements"] for timing in report["timings"]] == [512 << power for power in range(13)]
    verdicts = {err.partition("symmetric wins at")[2].splitlines()[0] for _, err in outputs}
    assert len(verdicts) == 1
