"""Tuning tables: in `status`, `export`, `import`, `prune` and the store, and in SGLang's own communicator."""

import gzip
import shutil
import sys
from importlib.util import find_spec

import pytest

from dgprecompile.cache.local import Cache
from dgprecompile.cache.tables import TABLES
from dgprecompile.host.library import engine_version
from dgprecompile.pipeline import retirement
from dgprecompile.pipeline import tables as sharing
from dgprecompile.pipeline.options import store_named
from symm_guard import tables
from tests.dgprecompile.in_process import main
from tests.support import SMALL, cli, engine_python, program, run
from tests.symm_guard.tables import table_for

OURS, SHARED = table_for(), table_for(shared_gpu=["GPU-1"])
OLD, NEW = (table_for(versions={"sglang": release}) for release in ("0.5.16", "0.5.23"))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """`machine(name, *tables)` moves to a machine that has these tables, and gives their folder."""

    def move_to(name, *held):
        monkeypatch.setenv("HOME", str(tmp_path / name))
        for table in held:
            tables.save(tables.default_folder(), table)
        return tmp_path / name / ".cache" / "symm_guard"

    return move_to


def names(*held):
    return sorted(table.name for table in held)


def listed(*options):
    return [table["name"] for table in main("status", "--json", *options).json["tables"]]


@pytest.mark.quick
def test_both_packages_write_the_same_bytes(machine):
    [file] = machine("a", OURS).iterdir()
    assert (file.name, file.read_bytes()) == (TABLES.file_name(OURS), TABLES.encode(OURS))
    assert TABLES.decode(file.read_bytes()) == OURS


@pytest.mark.quick
def test_status_lists_them_and_prune_removes_the_damaged_the_named_and_the_stale(machine, monkeypatch):
    folder = machine("a", OURS, SHARED, OLD, NEW)
    (folder / f"{NEW.name[:-1]}x.json").write_text("someone else's")
    (damaged := folder / f"allreduce-{'0' * 16}.json").write_text("{")
    shown = main("status").out
    assert f"{OURS.name}: 8 ranks on 1 node, GPU NVIDIA H200 (132 SMs), bfloat16 (driver 580.65.06, " in shown
    assert shown.count("shared a GPU") == 1 and f"{damaged} is damaged" in shown
    assert main("prune", "--json").ok().json["removed"] == 1 and listed() == names(OURS, SHARED, OLD, NEW)
    monkeypatch.setattr(retirement, "engine_version", lambda _: "0.5.23")
    assert "0.5.23 here, 0.5.16 in the table" in main("prune", "--stale", "--dry-run").ok().out and len(listed()) == 4
    main("prune", "--stale", "--retire", SHARED.name).ok()
    assert listed() == names(OURS, NEW) and len(list(folder.iterdir())) == 3
    main("prune", "--retire", SHARED.name).failed(2, OURS.name)


@pytest.mark.quick
def test_an_archive_carries_them_but_not_one_from_a_shared_gpu(machine, tmp_path, monkeypatch):
    machine("a", OURS, SHARED)
    main("export", tmp_path / "archive", "--cache-dir", tmp_path / "mistyped").failed(1, "holds no kernels")
    assert main("export", tmp_path / "archive", "--json").ok().json["tables"] == 1
    machine("b")
    monkeypatch.setenv("DGPRECOMPILE_CACHE_ROOT", str(tmp_path / "root"))
    done = main("import", tmp_path / "archive").ok()
    assert f"1 tuning table imported into {tmp_path / 'root' / 'symm_guard'}" in done.out and not done.err
    assert tables.load(tmp_path / "root" / "symm_guard", OURS.key) == OURS and listed() == names(OURS)


def test_they_travel_with_kernels_and_only_then_need_the_newer_archive(machine, cache, tmp_path):
    for name, held, version in (("a", (), 3), ("b", (OURS,), 4)):
        machine(name, *held)
        assert main("export", tmp_path / name / "archive", "--cache-dir", cache, "--json").ok().json["kernels"]
        assert f'"format": {version},'.encode() in gzip.decompress((tmp_path / name / "archive").read_bytes())[:1024]
    store = tmp_path / "store"
    machine("b", SHARED)
    cli(*SMALL, "--cache-dir", cache, "--remote", store, "--remote-read-only").ok()
    assert not store.exists()
    cli(*SMALL, "--cache-dir", cache, "--remote", store).ok()
    machine("c")
    cli(*SMALL, "--cache-dir", cache, "--remote", store, "--remote-read-only").ok()
    assert listed("--cache-dir", cache) == listed("--remote", store) == names(OURS)


@pytest.mark.quick
def test_a_store_keeps_them_until_they_are_retired(machine, tmp_path, monkeypatch):
    url, cache = tmp_path / "store", Cache(tmp_path / "cache")
    machine("a", OURS, SHARED, OLD, NEW)
    sharing.exchange(cache, store_named(url, False))
    prune = ["prune", "--remote", url, "--json"]
    assert main(*prune, "--min-age=0").ok().json["removed"] == 0 and listed("--remote", url) == names(OURS, OLD, NEW)
    monkeypatch.setattr(retirement, "engine_version", lambda _: "0.5.23")
    assert main(*prune, "--stale").ok().json["recent"] == 1
    main(*prune, "--min-age=0", "--stale", "--retire", OURS.name).ok()
    assert listed("--remote", url) == names(NEW)


@pytest.mark.quick
def test_a_damaged_or_misplaced_object_is_a_miss_and_is_replaced(machine, tmp_path):
    url, objects = tmp_path / "store", tmp_path / "store" / "v2" / "tables"
    machine("a")
    sharing.keep(OURS, store_named(url, False))
    shutil.copy(objects / OURS.name, objects / OLD.name)
    (objects / OURS.name).write_bytes(b"damaged")
    assert len(main("status", "--remote", url, "--json").json["damaged_tables"]) == 2
    machine("b")
    assert [sharing.find(table.key, store_named(url, False)) for table in (OURS, OLD)] == [None, None]
    machine("a")
    sharing.exchange(Cache(tmp_path / "cache"), store_named(url, False))
    folder = machine("b")
    assert sharing.find(OURS.key, store_named(url, True)) == OURS == tables.load(folder, OURS.key)


@pytest.mark.parametrize(("release", "ranks"), [("sglang", 4), ("sglang-older", 8)])
def test_sglangs_own_communicator_is_tuned_once(release, ranks, tmp_path):
    arguments = ["sglang_mscclpp:on_cpu", "gloo", ranks, 1, 200, tmp_path]
    outcomes = program("ranks", *arguments, python=engine_python(release))
    assert "result" in outcomes[0] and outcomes == [outcomes[0]] * ranks, outcomes
    seen = outcomes[0]["result"]
    two_nodes = [seen.pop(name) for name in ("two nodes", "two nodes again") if release == "sglang"]
    assert {name: (each["timed"], each["in the store"]) for name, each in seen.items()} == {
        "first": (True, 0),
        "second": (False, 0),
        "one rank lacks it": (True, 1),
        "new machine": (False, 1),
        "one rank refuses a winner": (True, 1),
        "symmetric memory": (True, 1),
        "one rank has no plugin": (True, 1),
    }
    assert (seen["new machine"]["here"], seen["symmetric memory"]["here"]) == (1, 2)
    chosen = seen["one rank has no plugin"]["choices"]
    assert len({tuple(choice) for choice in chosen.values()}) > 1 and len(chosen) == 5
    assert all(each["choices"] == chosen for each in seen.values())
    if two_nodes:
        tuned, loaded = two_nodes
        assert (tuned["timed"], loaded["timed"], loaded["here"]) == (True, False, 2 + 3)
        assert loaded["choices"] == tuned["choices"] and "allreduce_rsag_reducescatter" in str(loaded["choices"])


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("mscclpp"), reason="needs MSCCL++, which has no package and is built from source")
def test_sglangs_own_communicator_with_the_real_mscclpp(tmp_path):
    python = sys.executable if engine_version("sglang") == "0.5.16" else engine_python("sglang-older")
    env = {"DGPRECOMPILE_CACHE_ROOT": tmp_path, "MSCCLPP_SOCKET_IFNAME": "lo"}
    starts = []
    for name in ("first", "second"):
        (folder := tmp_path / name).mkdir()
        done = run(python, "-m", "tests.programs.ranks", "sglang_mscclpp:on_gpu", "gloo", 8, 1, 100, folder, env=env)
        print(done.out, done.err)
        assert "result" in done.last_json[0] and done.last_json == [done.last_json[0]] * 8, done.last_json
        starts.append(done.last_json[0]["result"])
    first, second = starts
    assert (first["timed"], first["sums"], len(first["choices"])) == (True, [True, True], 3)
    assert second == first | {"timed": False}
    [file] = (tmp_path / "symm_guard").iterdir()
    assert TABLES.decode(file.read_bytes()).shared_gpu
