"""The tuned all-reduce, in real processes. Over gloo, its candidates are planted, and move a clock of their own."""

import json
import sys
from importlib.util import find_spec

import pytest

from symm_guard import SymmGuardError, TunedAllReduce
from tests.support import program, run

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def everyone(tmp_path_factory):
    outcomes = program("ranks", "tuning:everything", "gloo", 4, 1, 200, tmp_path_factory.mktemp("ranks"))
    assert all("result" in each for each in outcomes), outcomes
    return [each["result"] for each in outcomes]


@pytest.fixture
def seen(everyone):
    def same_on_all(name):
        assert [each[name] for each in everyone] == [everyone[0][name]] * 4
        return everyone[0][name]

    return same_on_all


def test_the_fastest_on_the_slowest_rank_wins_unless_a_simpler_one_is_as_good(seen):
    assert seen("table") == [[1024, "small", 20, 5], [4096, "large", 60, 100 / 60], [65536, "large", 30, 100 / 30]]


def test_what_one_rank_refuses_or_gets_wrong_is_dropped_by_all(seen):
    assert seen("notes") == [
        "Dropped unconnected: it could not start (rank 1: not here).",
        "Dropped refused: it was refused by rank 1 (not here).",
        "Dropped wrong: it gave rank 2 a wrong sum of 1024 bytes of torch.float16.",
        "Dropped overruns: it gave rank 0 a wrong sum of 1024 bytes of torch.float32.",
    ]


def test_it_says_what_it_takes_and_reduces_the_rest_too(seen):
    taken = {"float32", "float16", "bfloat16"}
    assert seen("sums") == {name: [name in taken, True] for name in seen("sums")} and len(seen("sums")) == 7
    assert seen("others") == [False, False, [3]]
    assert seen("odd tensors") == [4096, 4096]


def test_the_switch_nests_and_is_restored_after_an_error(seen):
    assert seen("switched") == [True, [False, True], True]


def test_a_closed_one_takes_nothing(seen):
    assert seen("closed") == [False, "the all-reduce is closed. Make a new one."]


def test_a_second_start_loads_the_table_and_times_nothing(seen):
    assert (seen("first"), seen("second"), seen("mended")) == ([False, True, 50], [True, False, 50], [True, False, 43])
    assert seen("file")["format"] == 1
    assert seen("file")["table"] == [{"size": 1024, "winner": "fast", "time_us": 50, "plain_us": 100}]
    assert seen("file")["key"] == {
        "collective": "allreduce",
        "gpu": "none",
        "ranks": 4,
        "nodes": 1,
        "links": {"memory": 12},
        "shared_gpu": [],
        "dtype": "bfloat16",
        "symmetric_memory": False,
        "candidates": ["plain", "fast"],
        "sizes": [1024],
        "nccl_settings": [],
        "versions": {"torch": torch.__version__},
    }


@pytest.mark.parametrize(
    ("why", "time"),
    {
        "absent": 41,
        "damaged": 42,
        "different": 43,
        "retune": 45,
        "another type": 46,
        "other candidates": 100,
        "winner broke": 100,
    }.items(),
)
def test_all_ranks_tune_again_together(seen, why, time):
    assert seen(why) == [False, True, time]


def test_each_key_has_one_file(seen):
    assert seen("files") == 3


def test_a_table_that_cannot_be_stored_is_still_used(seen):
    file, note = seen("unwritable")
    assert file is None and note.startswith("The table cannot be stored (rank 3: NotADirectoryError")


def test_ranks_that_ask_for_different_things_are_told(everyone):
    assert all("rank 1 asks for ['torch.bfloat16', [2048]" in each["other arguments"] for each in everyone)


def test_groups_are_tuned_apart(everyone):
    assert [each["halves"][0] for each in everyone] == [1, 1, 5, 5]


def test_a_ranks_end_during_tuning_reaches_the_others(tmp_path):
    ways = {
        "raises": "rank 1 failed: MemoryError: out of memory",
        "hangs in a collective": "gave up after 3 s in a collective call",
        "hangs before an exchange": "gave up after 3 s of waiting for rank 1",
        "is killed": "rank 1 died",
    }
    first, troubled, last = program("ranks", "tuning:goes_wrong", "gloo", 3, 1, 90, tmp_path, *ways)
    assert troubled == {"died": 9} and not (tmp_path / "tables").exists()
    for outcome in (first, last):
        for error, expected in zip(outcome["result"], ways.values(), strict=True):
            assert error.startswith(f"PeerError: {expected}")


def test_one_rank_has_nothing_to_tune():
    with TunedAllReduce() as reducer:
        tensor = torch.ones(256)
        assert (reducer.table, reducer.accepts(tensor), reducer.all_reduce(tensor).sum()) == ((), False, 256)


@pytest.mark.parametrize("options", [{"dtype": torch.int8}, {"sizes": []}, {"sizes": [100]}, {"sizes": [1 << 40]}])
def test_bad_arguments_are_named(options):
    with pytest.raises(SymmGuardError, match=f"{next(iter(options))} .*; expected"):
        TunedAllReduce(**options)


def test_the_command_stores_a_table_under_the_one_root_and_then_loads_it(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    tune = [*torchrun, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "symm_guard", "tune"]
    first = run(*tune, env={"CUDA_VISIBLE_DEVICES": "", "DGPRECOMPILE_CACHE_ROOT": tmp_path}).ok().out.splitlines()
    [file] = (tmp_path / "symm_guard").iterdir()
    assert first[0].split() == ["size", "winner", "time", "gain", "over", "plain"]
    assert first[15].split()[:3] == ["8", "MiB", "plain"] and first[15].endswith(" us  1.00x")
    assert "The symmetric pool and MSCCL++ need GPUs" in first[16] and first[17:] == [f"Stored {file}."]
    second = run(*tune, "--json", "--table-dir", file.parent, env={"CUDA_VISIBLE_DEVICES": ""}).ok().json
    assert second["loaded"] is True
    assert second["table"] == [row | {"gain": 1} for row in json.loads(file.read_text())["table"]]


def test_the_command_outside_torchrun():
    run(sys.executable, "-m", "symm_guard", "tune").failed(2, "torchrun --nproc-per-node N -m symm_guard tune")
    run(sys.executable, "-m", "symm_guard", "tune", "--size=1000").failed(2, "multiple of 16")


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("mscclpp"), reason="needs MSCCL++, which has no package and is built from source")
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_real_mscclpp(ranks, tmp_path):
    def start(name):
        (folder := tmp_path / name).mkdir()
        arguments = ["tuning:on_gpu", "nccl", ranks, 1, 100, folder, tmp_path / "tables"]
        done = run(sys.executable, "-m", "tests.programs.ranks", *arguments, env={"MSCCLPP_SOCKET_IFNAME": "lo"})
        print(done.out, done.err)
        assert all("result" in each for each in done.last_json), done.last_json
        return [each["result"] for each in done.last_json]

    first, second = start("first"), start("second")
    names = ["plain", "symmetric", "allpair_packet/8x512", "packet/21x512", *["rsag_zero_copy/32x512"] * (ranks == 4)]
    assert [(each["loaded"], each["timed"]) for each in first + second] == [(False, True)] * ranks + [
        (True, False)
    ] * ranks
    for each in first:
        assert each["turns"] == {name: [[True, True]] * 4 + [True] for name in names}
        [dropped] = [note for note in each["notes"] if note.startswith("Dropped")]
        assert dropped.startswith("Dropped packet/1000x256: it was refused by rank 0")
    for each in first + second:
        assert each["table"] == first[0]["table"] and len(each["table"]) == 2
        assert each["own sums"] == [[True, True], [True, True], [False, True]] and each["own graph"]
        assert len(each["key"]["shared_gpu"]) == 1 and each["key"]["links"] == {"same GPU": ranks * (ranks - 1)}
        assert each["freed"] == [[True, True], [False, False], 0]
