"""A fleet's operator asks what a cache or a store holds, and retires deployments from it."""

import json
import os
import shutil
import tarfile
import threading
import time
from dataclasses import replace

import pytest

import dgprecompile
from dgprecompile.cache.artifacts import examine
from dgprecompile.cache.holdings import Holdings
from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import MANIFESTS
from dgprecompile.cache.rehearsals import REHEARSALS
from dgprecompile.cache.store import UPLOADS, Store, name_of
from dgprecompile.cache.writer import Writer
from dgprecompile.core.rehearsal import Rehearsal
from dgprecompile.jits import OTHER_JITS
from dgprecompile.pipeline import sharing
from dgprecompile.pipeline.bake_record import BakeRecord
from dgprecompile.pipeline.options import Options, store_named
from tests.dgprecompile.in_process import main
from tests.support import MAX_M, ROOT, SHAPES, entries, snapshot

# All their kernels are in `baked`, so no bake here discovers or compiles.
FLEET = {"chat": SHAPES[0], "code": SHAPES[1], "math": SHAPES[2]}


def file_of(folder, *names, **more):
    """A deployments file, of names from FLEET and of other tables."""
    tables = {name: {"shapes": FLEET[name]} for name in names} | more
    lines = [
        "[[deployment]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
        for keys in ({"name": name, "gpu": "h200", "max_m": MAX_M, **own} for name, own in tables.items())
    ]
    (path := folder / f"{len(list(folder.glob('*.toml')))}.toml").write_text("".join(lines))
    return f"--deployments={path}"


class Place:
    """A cache or a store, which is filled from a copy of `baked`."""

    def __init__(self, baked, folder, store=None):
        self.baked, self.folder, self.store, self.cache = baked, folder, store, folder / "cache"
        self.where = f"--remote={store}" if store else f"--cache-dir={self.cache}"

    def bake(self, *names, **more):
        shutil.copytree(self.baked, self.cache, dirs_exist_ok=True)
        options = [file_of(self.folder, *names, **more), f"--cache-dir={self.cache}", f"--remote={self.store or ''}"]
        done = main("bake", *options, "--json", "--allow-partial")  # for vLLM, which is not here
        for path in Holdings(Cache(self.baked)).records:
            (self.cache / path.relative_to(self.baked)).unlink()
        return done

    def names(self):
        report = main("status", self.where, "--json").json
        return sorted(each["deployment"] for each in report["deployments" if self.store else "bakes"])

    def prune(self, *options):
        return main("prune", self.where, *options, *["--min-age=0"] * bool(self.store), "--json").ok().json

    def keep(self, *names, **more):
        return self.prune(file_of(self.folder, *names, **more))

    def lacking(self, *names, **more):
        """How many kernels a node would have to compile."""
        options = [self.where, *[f"--cache-dir={self.folder / 'empty'}"] * bool(self.store), "--kernels", "--json"]
        found = main("plan", file_of(self.folder, *names, **more), *options).ok().json
        return found["kernels"] - found["cached"] - found["in_store"]

    def kernels(self):
        held = store_named(self.store, True).listing("entries") if self.store else entries(self.cache)
        return len(held)


@pytest.fixture(params=["cache", "folder"])
def place(request, baked, tmp_path):
    return Place(baked, tmp_path, tmp_path / "store" if request.param == "folder" else None)


@pytest.fixture
def store(baked, tmp_path):
    (found := Place(baked, tmp_path, tmp_path / "store")).bake(*FLEET).ok()
    return found


def retire_one_by_one(place):
    assert place.bake(*FLEET).ok().json["names"] == place.names() == list(FLEET)
    everything, kept = place.kernels(), file_of(place.folder, "chat", "code")
    assert place.keep(*FLEET)["items"] == []

    listed = place.prune(kept, "--dry-run")
    assert listed["removed"] == 0 and place.names() == list(FLEET) and place.kernels() == everything
    done = place.prune(kept)
    assert (done["items"], done["bytes"]) == (listed["items"], listed["bytes"])
    assert "math is not among the deployments" in {item["reason"] for item in done["items"]}
    assert place.names() == ["chat", "code"] and place.lacking("chat", "code") == 0
    assert place.kernels() == main("plan", kept, "--kernels", "--json", f"--cache-dir={place.baked}").json["kernels"]

    main("prune", place.where, "--retire=cdoe").failed(2, "'chat', 'code'")
    place.prune("--retire=code")
    assert place.names() == ["chat"] and place.lacking("chat") == 0 and main("status", place.where).ok()
    place.prune("--retire=chat")
    assert place.kernels() == 0 and main("status", place.where).status == 1


def test_three_deployments_are_retired_one_by_one(place, tmp_path):
    retire_one_by_one(place)
    assert not place.store or not snapshot(place.store)


def test_retiring_a_fine_tune_leaves_another_with_the_same_shapes(place):
    tune = {"shapes": FLEET["chat"]}
    place.bake("chat").ok(), place.bake(tuned=tune).ok()
    assert place.names() == ["chat", "tuned"]
    place.prune("--retire=chat")
    assert place.names() == ["tuned"] and place.lacking(tuned=tune) == 0


def test_a_deployment_that_was_renamed_keeps_its_kernels(place):
    place.bake("chat", "math").ok()
    place.keep(talk={"shapes": FLEET["chat"]})
    assert place.names() == ["chat"] and place.lacking("chat") == 0


@pytest.mark.parametrize("now", [{"shapes": FLEET["code"]}, {"shapes": FLEET["chat"], "max_m": 16}])
def test_what_a_deployment_needed_before_a_change_goes_once_that_is_baked(place, now):
    place.bake("chat").ok()
    assert place.keep(chat=now)["items"] == []
    place.bake(chat=now).ok()
    assert "chat has changed since" in {item["reason"] for item in place.keep(chat=now)["items"]}
    assert place.names() == ["chat"] and main("status", place.where).ok()


def rehearsed(place, name, key, shapes=FLEET["chat"]):
    """Bake a deployment whose plan has a rehearsal with this key."""
    made = dgprecompile.plan(shapes=[shapes], max_m=MAX_M, gpu="h200")
    dgprecompile.bake(replace(made, name=name, rehearsals=(Rehearsal(key * 32, "0" * 16, (), ()),)), place.cache)


def rehearsals(place):
    return "".join(sorted(found.key[0] for found in Cache(place.cache).kept(REHEARSALS)))


def test_a_rehearsal_goes_with_the_last_deployment_that_uses_it(baked, tmp_path):
    (place := Place(baked, tmp_path)).bake(*FLEET).ok()
    for name, key in [("chat", "a"), ("tuned", "a"), ("tuned", "b")]:
        rehearsed(place, name, key)
    rehearsed(place, "code", "c", FLEET["code"])
    assert place.prune("--unused", "--dry-run")["items"] == place.prune("--unused")["items"] == []
    place.prune("--retire=chat")
    assert rehearsals(place) == "abc"
    assert sum("rehearsal" in item["reason"] for item in place.prune("--retire=tuned", "--dry-run")["items"]) == 2
    place.prune("--retire=tuned")
    assert rehearsals(place) == "c"

    shutil.rmtree(place.cache / "dgprecompile" / "bakes")  # as an earlier release left it
    place.prune("--retire=math", "--unused")
    assert rehearsals(place) == "c"
    place.prune("--retire=code")
    assert rehearsals(place) == ""


def test_a_bake_puts_back_a_rehearsal_that_a_prune_took_before_its_outcome_was_there(baked, tmp_path, monkeypatch):
    (place := Place(baked, tmp_path)).bake("chat").ok()
    with Writer(Cache(place.cache)) as writer:
        writer.save(REHEARSALS, Rehearsal("a" * 32, "0" * 16, (), ()))
    finish, seen = BakeRecord.finish, []

    def after_a_prune(*arguments):
        place.prune("--unused")
        seen.append(rehearsals(place))
        finish(*arguments)

    monkeypatch.setattr(BakeRecord, "finish", after_a_prune)
    rehearsed(place, "chat", "a")
    place.prune("--unused")
    assert seen == [""] and rehearsals(place) == "a"


def move_to_another_stack(place, name):
    """Rewrite a deployment's record as an image with another DeepGEMM would have written it."""
    kind, folder = (UPLOADS, place.store / "v2") if place.store else (MANIFESTS, place.cache / "dgprecompile")
    for path in list((folder / kind.folder).iterdir()):
        if (found := kind.decode(path.read_bytes())).deployment == name:
            moved = replace(found, fingerprint=replace(found.fingerprint, deep_gemm="0.0.1"))
            path.rename(path.with_stem(kind.name_of(moved))).write_bytes(kind.encode(moved))


def test_the_other_engine_and_other_stacks_are_spared(place):
    place.bake("chat", "code", theirs={"shapes": FLEET["math"], "engine": "vllm"}).ok()
    move_to_another_stack(place, "code")
    assert place.keep("chat")["items"] == []
    both = file_of(place.folder, "chat", other={"shapes": FLEET["chat"], "engine": "vllm"})
    assert place.prune(both, "--engine=sglang")["items"] == []
    move_to_another_stack(place, "theirs")
    place.prune("--stale", "--engine=sglang")
    assert place.names() == ["chat", "theirs"]


def test_a_store_spares_what_is_recent_and_all_that_it_needs(store):
    kept, everything = file_of(store.folder, "chat"), store.kernels()
    for path in snapshot(store.store):
        if path.parent.name != "deployments" or b'"math"' in path.read_bytes():
            os.utime(path, (time.time() - 25 * 3600,) * 2)
    done = main("prune", store.where, kept, "--json").ok()
    assert store.names() == ["chat", "code"] and store.lacking("chat", "code") == 0 and store.kernels() < everything
    assert f"spared {done.json['recent']} objects" in done.err


def test_a_store_keeps_files_that_are_not_its_objects_or_are_on_their_way(store):
    others = ["README", "v1/entries/old", "v2/notes.txt", "v2/mine/file", "v2/entries/.arriving.0123abcd"]
    abandoned = ["v2/entries/.stopped.0123abcd", "v2/pruning/killed"]
    for name in others + abandoned:
        (store.store / name).parent.mkdir(parents=True, exist_ok=True)
        (store.store / name).touch()
        os.utime(store.store / name, (0, 0)) if name in abandoned else None
    store.prune(*(f"--retire={name}" for name in FLEET))
    assert set(snapshot(store.store)) == {store.store / name for name in others}


def test_a_damaged_record_stops_a_prune_until_it_is_baked_again_or_retired(store):
    records = {UPLOADS.decode(path.read_bytes()).deployment: path for path in store.store.glob("v2/deployments/*")}
    for name in ("chat", "math"):
        records[name].write_bytes(records[name].read_bytes()[:-9])
    before, lost = snapshot(store.store), f"deployments/{records['math'].name}"
    main("status", store.where).failed(1, "code", f"{lost} is damaged")
    main("prune", store.where, "--min-age=0").failed(1, "cannot tell", "--retire deployments/")
    assert snapshot(store.store) == before
    store.bake("chat").ok()
    store.prune(f"--retire={lost}")
    assert store.names() == ["chat", "code"] and main("status", store.where).ok()


def test_status_lists_a_store_and_names_what_it_lacks(store):
    report = main("status", store.where, "--json").ok().json
    assert report["bytes"] == sum(path.stat().st_size for path in snapshot(store.store))
    assert {each["environment"]["num_sms"] for each in report["deployments"]} == {132}
    for path in store.store.glob("v2/entries/*gemm*"):
        path.unlink()
    main("status", store.where).failed(1, "3 deployments", *(f"{name} lacks" for name in FLEET))
    assert store.lacking(*FLEET) == store.bake(*FLEET).ok().json["uploaded"] > 0
    main("status", store.where).ok()


def test_verify_says_whether_a_roll_out_would_compile_and_writes_nothing(baked, tmp_path, monkeypatch):
    (store := Place(baked, tmp_path, tmp_path / "store")).bake("chat").ok()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DGPRECOMPILE_REMOTE", str(tmp_path / "another"))
    today, tomorrow = file_of(tmp_path, "chat"), file_of(tmp_path, "chat", "math")
    before = snapshot(tmp_path)
    assert main("verify", today, store.where, "--json").ok().json["remote"] == str(store.store)
    # The cache is whole, and does not count.
    failed = main("verify", tomorrow, store.where, f"--cache-dir={store.cache}", "--json").failed(1).json
    assert failed["missing"] == len(failed["problems"]) > 0 and all("masked" in line for line in failed["problems"])
    assert snapshot(tmp_path) == before


def test_the_variable_names_no_store_for_status_verify_or_prune(store, monkeypatch):
    monkeypatch.setenv("DGPRECOMPILE_REMOTE", str(store.store))
    before, kept, empty = snapshot(store.store), file_of(store.folder, "chat"), f"--cache-dir={store.folder / 'none'}"
    main("status", empty).failed(1, "does not exist")
    main("verify", kept, empty).failed(1, "nothing was baked")
    assert main("prune", kept, "--min-age=0", f"--cache-dir={store.cache}", "--json").ok().json["removed"]
    for command in ("status", "verify", "prune"):  # as from a script whose own variable is unset
        main(command, "--remote=").failed(2, "--remote is empty")
    monkeypatch.setenv("DGPRECOMPILE_REMOTE_READ_ONLY", "1")
    main("prune", kept, store.where, "--min-age=0").failed(2, "DGPRECOMPILE_REMOTE_READ_ONLY")
    assert snapshot(store.store) == before


@pytest.mark.quick
@pytest.mark.parametrize("command", [["status"], ["prune"], ["prune", "--dry-run"]])
def test_a_mistyped_folder_is_refused_and_not_made(command, tmp_path):
    main(*command, "--remote", tmp_path / "stoer").failed(3, "stoer", "Check its name")
    assert not (tmp_path / "stoer").exists()


def test_a_folder_of_records_that_cannot_be_listed_is_not_taken_for_empty(store):
    shutil.rmtree(records := store.store / "v2" / "deployments")
    records.symlink_to(records)
    before = store.kernels()
    main("prune", store.where, "--min-age=0").failed(3, "cannot be read")
    assert store.kernels() == before


def test_a_bake_puts_back_what_a_prune_took_after_it_was_fetched(store, monkeypatch):
    push = Store.push

    def after_a_prune(*arguments):
        store.prune("--retire=chat")
        return push(*arguments)

    monkeypatch.setattr(Store, "push", after_a_prune)
    tune = file_of(store.folder, tuned={"shapes": FLEET["chat"]})
    done = main("bake", tune, store.where, f"--cache-dir={store.folder / 'new'}", "--json").ok().json
    assert done["fetched"] == done["kernels"] and done["uploaded"] > 0
    assert "tuned" in store.names() and main("status", store.where).ok()


def test_a_bake_waits_for_a_prune_that_has_not_seen_its_record(store):
    pruner = store_named(store.store, read_only=False)
    known, doomed = pruner.uploads()[0], list(pruner.listing())
    with_mark = threading.Event()

    def prune():
        with pruner.pruning() as delete:
            with_mark.set()
            while set(map(name_of, pruner.uploads()[0].values())) == set(known):
                time.sleep(0.01)
            time.sleep(0.3)  # in which a bake that did not wait would find all its objects there
            pruner.each(delete, doomed)

    (thread := threading.Thread(target=prune, daemon=True)).start()
    with_mark.wait()
    store.bake(tuned={"shapes": FLEET["chat"]}).ok()
    thread.join()
    assert store.names() == ["tuned"] and main("status", store.where).ok()


def test_a_bake_puts_back_what_a_prune_took_from_the_cache_before_its_manifest_was_there(store, monkeypatch):
    place, enter, pruned = Place(store.baked, store.folder), Writer.__enter__, []

    def after_a_prune(writer):
        if not pruned:
            pruned.append("started")
            pruned.append(place.prune("--retire=chat"))
        return enter(writer)

    monkeypatch.setattr(Writer, "__enter__", after_a_prune)
    done = main("bake", file_of(store.folder, tuned={"shapes": FLEET["chat"]}), place.where, store.where, "--json")
    assert done.ok().json["fetched"] > 0 and place.names() == ["code", "math", "tuned"]
    main("status", place.where).ok()


def test_the_other_jits_artifacts_go_with_the_last_deployment_that_lists_them(tmp_path):
    """They are real ones, from the store of an earlier release."""
    with tarfile.open(ROOT / "tests" / "data" / "2487569" / "store.tar.gz") as tar:
        tar.extractall(tmp_path, filter="data")
    [key], where = os.listdir(tmp_path / "store" / "v1" / "jits"), f"--remote={tmp_path / 'store'}"

    def fetched(node):
        roots = {jit: tmp_path / node / jit for jit in OTHER_JITS}
        with Writer(Cache(tmp_path / node)) as writer:
            found = sharing.fetch_inventory(store_named(tmp_path / "store", True), writer, key, roots)
        return found.moved_to(roots), [examine(artifact).state for artifact in found.artifacts(roots)]

    inventory, states = fetched("first")
    for name in ("chat", "tuned"):
        plan = replace(dgprecompile.plan(shapes=[SHAPES[0]], gpu="h200"), name=name)
        options = Options(store=store_named(tmp_path / "store", False))
        sharing.push(options, Cache(tmp_path / "first"), plan, None, inventory=inventory)
    shutil.rmtree(tmp_path / "store" / "v1")
    assert [each["other_kernels"] for each in main("status", where, "--json").ok().json["deployments"]] == [2, 2]
    main("prune", where, "--retire=chat", "--min-age=0").ok()
    assert fetched("second")[1] == states == ["sound"] * 2
    main("prune", where, "--retire=tuned", "--min-age=0").ok()
    assert not snapshot(tmp_path / "store")
