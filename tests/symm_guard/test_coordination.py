import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from symm_guard import PeerError
from symm_guard.turns import turn
from tests.support import program, run


def ranks(function, size, nodes, folder, *arguments, backend="gloo"):
    env = {"TMPDIR": folder}
    return program("ranks", f"coordination:{function}", backend, size, nodes, 60, folder, *arguments, env=env)


@pytest.mark.parametrize(("size", "nodes"), [(2, 1), (8, 2)])
def test_one_rank_works_on_each_node_and_all_wait_for_every_node(size, nodes, tmp_path):
    each = size // nodes
    for rank, outcome in enumerate(ranks("find_the_first", size, nodes, tmp_path)):
        first, chosen = rank % each == 0, rank % each == each - 1
        assert outcome == {"result": [[first, first, nodes], [first, first, nodes], [chosen, chosen, nodes]]}


@pytest.mark.parametrize(
    ("how", "leader", "own", "others"),
    [
        ("raises", 0, {"error": "OSError: no room"}, "rank 0 failed: OSError: no room"),
        ("is killed", 2, {"died": 9}, "rank 2 died"),
        ("is killed", 0, {"died": 9}, "store is gone"),
        ("is frozen", 2, {"frozen": True}, "rank 2 has been silent"),
        ("is slow", 2, None, "waiting for rank 2"),
    ],
)
def test_a_leaders_end_reaches_every_rank(how, leader, own, others, tmp_path):
    outcomes = ranks("leader_goes_wrong", 4, 2, tmp_path, how, leader)
    if own:
        assert outcomes.pop(leader) == own
    for outcome in outcomes:
        assert outcome["error"].startswith("PeerError") and others in outcome["error"]


@pytest.mark.parametrize(("when", "nodes"), [("before the call", 1), ("in the work", 2)])
def test_a_fork_does_not_hide_the_death_of_the_stores_host(when, nodes, tmp_path):
    host, other = ranks("host_leaves_a_fork", 2, nodes, tmp_path, when)
    os.kill(int((tmp_path / "helper").read_text()), signal.SIGKILL)
    assert host == {"died": 9} and "store is gone" in other["error"]


def test_a_fork_does_not_keep_a_dead_holders_turn(tmp_path):
    outcomes = ranks("holder_leaves_a_fork", 2, 1, tmp_path, backend="none")
    os.kill(int((tmp_path / "helper").read_text()), signal.SIGKILL)
    assert outcomes == [{"died": 9}, {"result": True}]


def test_ranks_meet_after_a_restart_that_only_one_agent_counted(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"--rdzv-endpoint=127.0.0.1:{probe.getsockname()[1]}"
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d"]
    agent += [endpoint, "--rdzv-id=test", "--local-addr=127.0.0.1", "-m", "tests.programs.elastic", tmp_path]
    with ThreadPoolExecutor() as pool:
        for done in pool.map(lambda _: run(*agent, timeout=200), range(2)):
            done.ok()
    seen = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2)]
    assert sorted(rank["restarts"] for rank in seen) == [0, 1]
    assert [rank["outcome"] for rank in seen] == [["met", True]] * 2


@pytest.mark.parametrize("when", ["before the call", "in the work"])
def test_a_frozen_store_does_not_stop_the_time_out(when, tmp_path):
    frozen, other = ranks("store_is_frozen", 2, 1, tmp_path, when)
    assert frozen == {"frozen": True} and "store has not answered" in other["error"]


def test_a_rank_that_dies_before_its_call_is_noticed(tmp_path):
    error = {"error": "PeerError: rank 1 died before it made this call"}
    assert ranks("one_does_not_come", 3, 1, tmp_path, "dead") == [error, {"died": 9}, error]


@pytest.mark.parametrize("launcher", ["none", "torchrun"])
def test_only_a_groups_ranks_meet(launcher, tmp_path):
    results = [each["result"] for each in ranks("only_some_ranks", 6, 2, tmp_path, launcher)]
    in_groups = ["SymmGuardError", True, False, True, "ZeroDivisionError", "PeerError"]
    assert results == [[outcome, outcome, rank in (0, 3)] for rank, outcome in enumerate(in_groups)]


def test_a_late_rank_is_not_taken_for_dead(tmp_path):
    assert [each["result"] for each in ranks("one_does_not_come", 3, 1, tmp_path, "late")] == [True, False, False]


def test_a_node_with_no_local_rank_0_still_does_the_work(tmp_path):
    assert [each["result"] for each in ranks("no_local_rank_0", 4, 2, tmp_path)] == [False, True, True, False]


def test_a_second_wait_repeats_the_outcome(tmp_path):
    failure = "rank 0 failed: ZeroDivisionError: division by zero"
    assert ranks("wait_twice", 2, 1, tmp_path) == [
        {"result": [1, "division by zero"]},
        {"result": [1, failure, failure, 2]},
    ]


def test_an_error_that_is_not_utf_8_reaches_every_rank(tmp_path):
    assert ranks("error_is_not_utf_8", 2, 1, tmp_path) == [
        {"error": "ValueError: bad \udcff name"},
        {"error": "PeerError: rank 0 failed: ValueError: bad \\udcff name"},
    ]


@pytest.mark.quick
def test_the_file_lock_names_its_holder(tmp_path):
    lock = tmp_path / "lock"
    with turn(lock, 0), pytest.raises(PeerError, match=f"process {os.getpid()} on"), turn(lock, 0):
        pass


def test_a_failure_after_the_work_reaches_every_rank(tmp_path):
    *others, last = ranks("follower_fails_afterwards", 3, 1, tmp_path)
    assert last == {"error": "MemoryError: out of memory"}
    assert others == [{"error": "PeerError: rank 2 failed: MemoryError: out of memory"}] * 2


def test_waiting_makes_no_collective_call(tmp_path):
    assert ranks("no_collective", 2, 1, tmp_path) == [{"result": 0}] * 2


def test_a_file_lock_serves_without_a_process_group(tmp_path):
    assert ranks("without_a_group", 4, 1, tmp_path, backend="none") == [{"result": "x"}] * 4


def test_preflight_without_a_gpu_says_how_little_it_checked():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = run(*torchrun, *local, "-m", "symm_guard", "check", env={"CUDA_VISIBLE_DEVICES": ""}).ok()
    assert done.out.count("ok  ") == 2
    assert "only the coordination, over gloo" in done.out


def test_preflight_outside_torchrun():
    run(sys.executable, "-m", "symm_guard", "check").failed(2, "torchrun --nproc-per-node")
