"""The search, the candidates and the files, with no process group. The timings here are a simulation."""

import json
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scripts.simulate_tuning import simulate
from symm_guard import tables
from symm_guard.msccl import algorithms_for
from symm_guard.search import search
from tests.symm_guard.tables import table_for

pytestmark = pytest.mark.quick


def searched(times, jitter=0.0, seed=0):
    chance, counts = random.Random(seed), Counter()

    def time(order):
        counts.update(order)
        return [times[each] * chance.lognormvariate(0, jitter) for each in order]

    return search(len(times), time).winner, counts


def test_in_a_simulation_a_third_of_the_launches_come_within_3_percent():
    figures = simulate(machines=5, jitter=0.01)
    assert figures["launches"] <= 1 / 3 and figures["worst excess"] <= 0.03


def test_in_a_simulation_of_a_noisy_machine_the_launches_stay_under_a_third():
    figures = simulate(machines=5, jitter=0.05)
    assert figures["launches"] <= 1 / 3 and figures["mean excess"] <= 0.03


@given(st.lists(st.floats(1, 100), min_size=1, max_size=70))
def test_steady_timings_give_the_simplest_within_1_percent_of_the_best(times):
    assert searched(times)[0] == next(at for at, time in enumerate(times) if time <= min(times) * 1.01)


def test_clear_losers_go_after_two_timings_and_the_baseline_after_four():
    winner, counts = searched([50, 10, 30, 10.2, 12], jitter=0.01)
    assert winner == 1 and (counts[0], counts[2], counts[4]) == (4, 2, 2) and counts[3] == counts[1] >= 4


def test_noise_seldom_unseats_the_simplest_of_equals():
    assert sum(searched([10] * 30, jitter=0.03, seed=seed)[0] == 0 for seed in range(100)) >= 80


def test_one_stall_does_not_drop_the_best():
    stalls = [5]
    assert search(2, lambda order: [10 * (stalls or [1]).pop() if each else 12 for each in order]).winner == 1


@pytest.mark.parametrize(
    ("ranks", "nodes", "nvls", "names"),
    [
        (2, 1, False, "allpair_packet packet"),
        (8, 1, False, "allpair_packet packet rsag_zero_copy"),
        (8, 1, True, "allpair_packet packet nvls_packet rsag_zero_copy nvls_zero_copy"),
        (16, 2, True, "multi_nodes " * 16),
        (32, 4, True, "multi_nodes " * 16),
        (24, 3, True, ""),
        (2, 2, True, ""),
    ],
)
def test_the_algorithms_suit_the_group(ranks, nodes, nvls, names):
    found = list(algorithms_for(ranks, nodes, nvls, sms=78, most=1 << 23))
    assert [each.name for each in found] == names.split()
    assert all(0 < blocks <= 78 for each in found for blocks, _ in each.launches)


def test_a_table_is_loaded_only_under_its_own_key(tmp_path):
    table = table_for(shared_gpu=["GPU-1"])
    tables.save(tmp_path, table)
    assert tables.load(tmp_path, table.key) == table and table.shared_gpu
    for other in (table_for(), table_for(shared_gpu=["GPU-2"])):
        assert tables.load(tmp_path, other.key) is None
        (tmp_path / f"{other.name}.json").write_bytes((tmp_path / f"{table.name}.json").read_bytes())
        assert tables.load(tmp_path, other.key) is None


def test_no_damage_to_a_file_gives_another_table(tmp_path):
    tables.save(tmp_path, table := table_for())
    [file] = tmp_path.iterdir()
    whole = file.read_bytes()
    later = json.dumps(json.loads(whole) | {"format": 2}).encode()
    for data in (b"", b"[]", b"null", b"[" * 100_000, whole[:-9], later):
        file.write_bytes(data)
        assert tables.load(tmp_path, table.key) is None
    for at in range(len(whole)):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert tables.load(tmp_path, table.key) in (None, table)
    file.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n"))
    assert tables.load(tmp_path, table.key) == table
