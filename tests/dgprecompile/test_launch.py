import pytest

from tests.support import compiles, entries, fake_nvcc, forbidden_nvcc, program, python_for, snapshot


def ranks(function, folder, *arguments, size=1, nodes=1, backend="none", **options):
    return program("ranks", f"hook:{function}", backend, size, nodes, 200, folder, *arguments, **options)


def result_of(outcomes):
    assert all("result" in outcome for outcome in outcomes), outcomes
    return [outcome["result"] for outcome in outcomes]


def make_nodes(folder, count):
    nodes = [folder / f"node-{node}" for node in range(count)]
    for node in nodes:
        node.mkdir()
        fake_nvcc(node)
    return nodes


@pytest.mark.parametrize(
    ("size", "nodes"), [(2, 1), (2, 2), (4, 1), pytest.param(4, 2, marks=pytest.mark.stack), (8, 1), (8, 2)]
)
def test_each_kernel_is_compiled_once_a_node_and_loaded_on_every_rank(size, nodes, dry, tmp_path):
    folders = make_nodes(tmp_path, nodes)
    results = result_of(ranks("cold_launch", tmp_path, size=size, nodes=nodes, backend="gloo", env=dry()))
    names = [entry.name for entry in entries(folders[0] / "jit")]
    assert len(names) == 2
    assert [len(compiles(folder)) for folder in folders] == [2] * nodes
    assert [result["compiled"] for result in results] == [2 * (rank % (size // nodes) == 0) for rank in range(size)]
    for result in results:
        assert (result["launched"], result["compiled_while_loading"], result["every_node_is_done"]) == (names, [], True)


def test_only_some_ranks_serve(dry, tmp_path):
    [node] = make_nodes(tmp_path, 1)
    _, *results = result_of(ranks("trainer", tmp_path, size=3, backend="gloo", env=dry()))
    assert [(result["compiled"], result["loaded"]) for result in results] == [(2, 2), (0, 2)]
    assert len(compiles(node)) == 2


def test_a_failing_leader_ends_every_rank(dry, tmp_path):
    fake_nvcc(make_nodes(tmp_path, 2)[1], "echo error: broken; exit 1")
    for rank, outcome in enumerate(ranks("cold_launch", tmp_path, size=4, nodes=2, backend="gloo", env=dry())):
        assert outcome["error"].startswith("BakeError") and "error: broken" in outcome["error"]
        assert ("rank 2 failed" in outcome["error"]) == (rank != 2)


def test_a_killed_leader_ends_every_rank(dry, tmp_path):
    make_nodes(tmp_path, 2)
    outcomes = ranks("leader_is_killed", tmp_path, size=4, nodes=2, backend="gloo", env=dry())
    assert outcomes.pop(2) == {"died": 9}
    assert outcomes == [{"error": "BakeError: DeepGEMM's kernels are not ready: rank 2 died"}] * 3


def test_replicas_with_a_leader_each_share_one_bake(dry, tmp_path):
    [node] = make_nodes(tmp_path, 1)
    results = result_of(ranks("replicas", tmp_path, size=3, env=dry()))
    assert sorted(result["compiled"] for result in results) == [0, 0, 2]
    assert len(compiles(node)) == 2


def test_a_daemonic_worker_can_bake(dry, tmp_path):
    make_nodes(tmp_path, 1)
    assert result_of(ranks("in_a_daemon", tmp_path, env=dry()))[0]["compiled"] == 2


@pytest.mark.stack
def test_a_warm_launch_only_reads_and_launches_each_kernel_once(device, cache, tmp_path):
    before, names = snapshot(cache), [entry.name for entry in entries(cache)]
    # Discovery would need the host compiler.
    env = {**device, **forbidden_nvcc(tmp_path), "NVCC_CCBIN": "no-such-compiler"}
    [seen] = result_of(ranks("warm_launch", tmp_path, cache, env=env))
    assert sorted(seen["no_budget"]["not_loaded"]) == names
    assert [seen["result"][key] for key in ("loaded", "compiled", "not_loaded")] == [len(names), 0, []]
    assert (seen["num_sms"], seen["kept_bytes"]) == (100, 0)
    assert snapshot(cache) == before
    if device:
        products = [name for name in seen["launches"] if "transpose" not in name]
        assert sorted(products) == [name for name in names if "transpose" not in name]


def test_loading_a_recording_keeps_a_setting_that_cannot_be_read(dry, cache, tmp_path):
    outcomes = ranks("replays_a_setting_with_no_getter", tmp_path, cache, env=dry())
    assert result_of(outcomes) == [{"left": True, "same kernels": True}]


@pytest.mark.stack
def test_a_compile_during_loading_is_reported(dry, cache, tmp_path):
    [seen] = result_of(ranks("entry_vanishes", tmp_path, cache, env=dry()))
    [entry] = seen["compiled_while_loading"]
    assert "transpose_fp32" in entry


@pytest.mark.stack
def test_an_error_while_loading_restores_everything(dry, cache, tmp_path):
    [seen] = result_of(ranks("entry_vanishes", tmp_path, cache, env={**dry(), **forbidden_nvcc(tmp_path)}))
    assert "raised" in seen
    assert (seen["num_sms"], seen["kept_bytes"]) == (100, 0)


@pytest.mark.stack
def test_first_use(dry, tmp_path):
    make_nodes(tmp_path, 1)
    assert result_of(ranks("first_uses", tmp_path, env=dry())) == [
        {"m = 0": False, "failed": True, "threads": [2, 2], "again": [2, 0], "fewer SMs": [3, 64]}
    ]


def test_first_use_does_not_wait_for_the_first_rank(dry, tmp_path):
    [node] = make_nodes(tmp_path, 1)
    outcomes = ranks("first_use_without_the_first_rank", tmp_path, size=3, backend="gloo", env=dry())
    assert (result_of(outcomes), len(compiles(node))) == ([0, 2, 2], 2)


def test_first_use_leaves_deep_gemm_alone_under_capture(dry, tmp_path):
    assert result_of(ranks("first_use_under_a_dry_capture", tmp_path, env=dry())) == [False]


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_first_use_is_put_off_under_capture(engine, cache, tmp_path):
    assert result_of(ranks("first_use_under_capture", tmp_path, cache, python=python_for(engine))) == [[False, True]]


@pytest.mark.gpu
def test_an_unguarded_warmup_in_a_symmetric_pool_hangs(cache, tmp_path):
    assert program("ranks", "pools:unguarded_warmup", "nccl", 2, 1, 25, tmp_path, cache) == [{"hung": True}] * 2
    assert len(list(tmp_path.glob("started-*"))) == 2, "they hung before the warm-up began"


@pytest.mark.gpu
def test_the_hook_in_a_symmetric_pool_finishes_and_leaves_it_unchanged(cache, tmp_path):
    expected = {"loaded": len(entries(cache)), "unchanged": True, "sums": True}
    assert result_of(program("ranks", "pools:guarded_warmup", "nccl", 2, 1, 80, tmp_path, cache)) == [expected] * 2
