"""The store that a fleet shares: a folder, and real S3 and HTTP servers on loopback."""

import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dgprecompile import InputError
from dgprecompile.cache.artifacts import examine
from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import MANIFESTS
from dgprecompile.cache.remote import Remote
from dgprecompile.cache.store import Store
from dgprecompile.core import elf
from dgprecompile.core.gpus import KNOWN
from dgprecompile.engines import find_library, find_stack
from dgprecompile.host import build
from dgprecompile.pipeline.options import store_named
from dgprecompile.pipeline.sharing import SharedEntries
from tests.dgprecompile.in_process import main
from tests.dgprecompile.test_pruning import Place, retire_one_by_one
from tests.seaweed import SECRET, s3_server
from tests.support import ROOT, SMALL, TINY, cli, entries, environment, forbidden_nvcc, jit, program, snapshot


def counts(done, *names):
    return [done.ok().json[name] for name in names or ("compiled", "fetched", "uploaded")]


def bake(folder, remote, *options, **env):
    return cli(*options, "--cache-dir", folder, "--remote", remote, "--json", env=env)


@pytest.fixture(scope="module")
def filled(baked, tmp_path_factory):
    """A folder that holds SMALL. Read it only."""
    store = tmp_path_factory.mktemp("store")
    assert counts(bake(baked, store, *SMALL)) == [0, 0, len(entries(baked))]
    return store


@pytest.fixture
def no_tools(tmp_path):
    """The variables of a node on which torch cannot be imported, and nvcc compiles nothing."""
    (tmp_path / "broken" / "torch").mkdir(parents=True)
    (tmp_path / "broken" / "torch" / "__init__.py").write_text("raise SystemExit('torch was imported')")
    return {**forbidden_nvcc(tmp_path), "PYTHONPATH": tmp_path / "broken", "NVCC_CCBIN": "none"}


@pytest.mark.stack
def test_a_second_node_runs_no_torch_and_no_compiler(baked, filled, no_tools, tmp_path):
    before, kernels = snapshot(filled), len(entries(baked))
    assert counts(bake(tmp_path / "jit", filled, *SMALL, **no_tools)) == [0, kernels, 0]
    assert counts(bake(tmp_path / "jit", filled, *SMALL, **no_tools)) == [0, 0, 0]
    assert snapshot(filled) == before
    cli("verify", *SMALL, "--cache-dir", tmp_path / "jit").ok()


def test_the_threads_of_a_fetch_read_the_headers_once(monkeypatch):
    reads, read = [], build.checksums_under
    monkeypatch.setattr(build, "checksums_under", lambda folder: reads.append(folder) or read(folder))
    ours = build.Build(find_stack("sglang", KNOWN["h200"]))
    with ThreadPoolExecutor(16) as pool:
        [(_, is_plain)] = set(pool.map(lambda _: (ours.digest, ours.is_plain), range(16)))
    assert is_plain and len(reads) == 1


def test_another_deployment_fetches_what_it_shares_and_may_be_kept_from_writing(filled, tmp_path):
    before, wider = snapshot(filled), [*TINY, "--shape=normal:256x1024", "--remote-read-only"]
    assert counts(bake(tmp_path / "jit", filled, *wider)) == [1, 2, 0]  # the layout kernel differs by K
    assert snapshot(filled) == before


def test_run_and_the_hook_fetch(baked, filled, no_tools, dry, tmp_path):
    echo = ["--", "sh", "-c", "echo $DGPRECOMPILE_REMOTE $DGPRECOMPILE_REMOTE_READ_ONLY"]
    options = [*SMALL, "--cache-dir", tmp_path / "run", "--remote", os.path.relpath(filled, ROOT), "--remote-read-only"]
    assert cli("run", *options, *echo, env=no_tools).ok().out == f"{filled} 1\n"
    keywords = json.dumps({"shapes": [word.partition("=")[2] for word in SMALL[:3]], "max_m": 128})
    env = {**dry(), **forbidden_nvcc(tmp_path), "DGPRECOMPILE_REMOTE": filled}
    loaded = program("load", tmp_path / "hook", keywords, env=env)
    assert (loaded["loaded"], loaded["compiled"]) == (len(entries(baked)), 0)
    assert len(entries(tmp_path / "run")) == len(entries(baked))


def test_damaged_objects_are_compiled_with_one_warning_and_replaced(no_tools, tmp_path):
    store = tmp_path / "store"
    assert counts(bake(tmp_path / "first", store, *TINY)) == [2, 0, 2]
    cut, swapped = sorted((store / "v2" / "entries").iterdir())
    swapped.write_bytes(cut.read_bytes())
    cut.write_bytes(cut.read_bytes()[:-9])
    done = bake(tmp_path / "second", store, *TINY)
    assert counts(done) == [2, 0, 2] and done.err.count("warning") == done.err.count("holds a damaged") == 1
    assert counts(bake(tmp_path / "third", store, *TINY, **no_tools)) == [0, 2, 0]


def test_http_is_read_only_and_its_password_is_never_shown(baked, filled, no_tools, tmp_path):
    seen = set()

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            seen.add((self.command, self.headers["Authorization"]))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=filled)) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://me:hunter2@127.0.0.1:{server.server_port}/"
        done = bake(tmp_path / "jit", url, *SMALL, **no_tools, NO_PROXY="127.0.0.1")
        server.shutdown()
    assert counts(done) == [0, len(entries(baked)), 0] and seen == {("GET", "Basic bWU6aHVudGVyMg==")}
    down = bake(tmp_path / "down", url, *SMALL, **no_tools, NO_PROXY="127.0.0.1").failed(3, "cannot be read")
    assert "hunter2" not in done.out + done.err + down.out + down.err


@pytest.mark.quick
@pytest.mark.parametrize("url", ["ftp://host/x", "s3://", "https://host/x?sig=hunter2", "ssh://me:hunter2@host"])
def test_a_url_that_cannot_be_a_store(url):
    with pytest.raises(InputError, match="expected a folder") as raised:
        store_named(url, read_only=False)
    assert "hunter2" not in str(raised.value)


@settings(max_examples=30)
@given(where=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_an_object_comes_back_whole_or_not_at_all(baked, filled, tmp_path_factory, where, bit):
    entry, folder = entries(baked)[-1], tmp_path_factory.mktemp("objects")
    [stored] = filled.glob(f"v2/entries/{entry.name}.*")
    (path := folder / stored.relative_to(filled)).parent.mkdir(parents=True)
    source, whole = hashlib.sha256((entry / "kernel.cu").read_bytes()).hexdigest(), stored.read_bytes()
    shared, at = shared_entries(), int(where * len(whole))

    def cubins(data):
        path.write_bytes(data)
        shared.store, found = Store(Remote(str(folder), True)), []
        shared.fetch(entry.name, source, lambda files: found.append(files["kernel.cubin"].read_bytes()))
        return found

    assert cubins(whole) == [(entry / "kernel.cubin").read_bytes()]
    assert cubins(whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :]) in ([], cubins(whole))
    assert cubins(whole[:at]) == []


@cache
def shared_entries():
    return SharedEntries(None, build.Build(find_stack("sglang", KNOWN["h200"])))


def read(store, name):
    return store.read(name, Path.read_bytes, older=None)


@pytest.mark.quick
def test_a_store_that_never_answers_is_given_up_once(monkeypatch, caplog):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0), backlog=64) as silent:
        store = Store(Remote(f"http://127.0.0.1:{silent.getsockname()[1]}", False, timeout=0.3))
        assert store.each(partial(read, store), map(str, range(100))) == [None] * 100
    assert caplog.text.count("the store") == caplog.text.count("sent nothing for 0.3 seconds") == 1


@pytest.mark.quick
def test_a_store_that_takes_no_uploads_is_still_read(tmp_path, caplog):
    store = Store(Remote(str(tmp_path / "store"), False))
    (file := tmp_path / "file").write_bytes(b"1")
    assert store.remote.put("v2/a", file)
    assert not any(store.remote.put(f"v2/a/{number}", file) for number in range(20))
    assert read(store, "a") == b"1" and caplog.text.count("takes no uploads") == 1


def to_fetch(store, folder, **env):
    """How many of TINY's kernels a node with an empty cache would take from a store."""
    options = [*TINY, "--cache-dir", folder / "empty", "--remote", store, "--json"]
    return cli("plan", "--kernels", *options, env=env).ok().json["in_store"]


def code(folder):
    return [elf.machine_code((entry / "kernel.cubin").read_bytes()) for entry in entries(folder)]


@pytest.fixture
def format_1(tmp_path):
    with tarfile.open(ROOT / "tests" / "data" / "2487569" / "store.tar.gz") as tar:
        tar.extractall(tmp_path / "released", filter="data")
    return tmp_path / "released" / "store"


def test_kernels_built_with_other_flags_are_neither_fetched_nor_served(baked, format_1, no_tools, tmp_path):
    store, flags = format_1, {"NVCC_APPEND_FLAGS": "-Xptxas -O0"}
    before = snapshot(store)
    main(*SMALL, "--cache-dir", baked, "--remote", store).ok()
    assert counts(bake(tmp_path / "slow", store, *TINY, **flags)) == [2, 0, 2]
    assert counts(bake(tmp_path / "slow-too", store, *TINY, **flags, **no_tools)) == [0, 2, 0]
    assert counts(bake(tmp_path / "plain", store, *TINY, **no_tools)) == [0, 2, 0]
    assert code(tmp_path / "slow") == code(tmp_path / "slow-too") != code(tmp_path / "plain")
    assert all(each in code(baked) for each in code(tmp_path / "plain"))
    # A later bake without the flags does not pass the first one's kernels off as its own.
    assert counts(bake(tmp_path / "slow", store, *TINY, **no_tools)) == [0, 2, 0]
    assert code(tmp_path / "slow") == code(tmp_path / "plain") and before.items() <= snapshot(store).items()


def test_a_node_with_a_patched_cutlass_header_fetches_nothing(baked, format_1, tmp_path):
    """The copy is as its wheel installed it, but for that header."""
    source, site = Path(find_library("sglang").folder), tmp_path / "site"
    shutil.copytree(source, site / source.name, ignore=shutil.ignore_patterns("__pycache__"))
    [record] = source.parent.glob("*deep_gemm*.dist-info")
    shutil.copytree(record, site / record.name)
    main(*SMALL, "--cache-dir", baked, "--remote", format_1).ok()
    assert to_fetch(format_1, tmp_path, PYTHONPATH=site) == 2 * (jit() == "new")  # the old one's keys hold its path
    with (site / source.name / "include" / "cutlass" / "arch" / "barrier.h").open("a") as header:
        header.write("#define PATCHED 1\n")
    assert to_fetch(format_1, tmp_path, PYTHONPATH=site) == 0


def test_zeroed_code_without_a_checksum_is_never_uploaded(baked, tmp_path):
    folder, store = shutil.copytree(baked, tmp_path / "jit"), tmp_path / "store"
    [*_, entry] = entries(folder)
    whole = (entry / "kernel.cubin").read_bytes()
    at = whole.index(bytes.fromhex("4d79000000000000"))  # the instruction that ends a thread
    (entry / "dgprecompile.json").unlink()
    for zeros, state in ((16, "corrupt"), (8, "unsealed")):  # half of an instruction does not show
        (entry / "kernel.cubin").write_bytes(whole[:at] + bytes(zeros) + whole[at + zeros :])
        assert examine(Cache(folder).own(entry.name)).state == state and code(folder) != code(baked)

    # A server does not wait for the compile that would tell.
    options = [*SMALL, "--cache-dir", folder, "--remote", store]
    next(iter(Cache(folder).files(MANIFESTS))).unlink()
    cli("run", *options, "--", "true").ok()
    assert len(list(store.glob("v2/entries/*"))) == len(entries(baked)) - 1
    assert not list(store.glob(f"v2/entries/{entry.name}*"))

    assert counts(cli(*options, "--json"), "adopted", "repaired", "uploaded") == [0, 1, 1]
    main(*SMALL, "--cache-dir", tmp_path / "next", "--remote", store).ok()
    assert code(tmp_path / "next") == code(baked)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


def test_racing_shards_fill_s3_for_the_rest(s3, no_tools, tmp_path):
    def start(number, shard):
        options = [*TINY, "--cache-dir", tmp_path / str(number), "--remote=s3://kernels/race", f"--shard={shard}"]
        command = [sys.executable, "-m", "dgprecompile", *map(str, options)]
        return subprocess.Popen(command, env=environment(), cwd=ROOT, stdout=subprocess.DEVNULL)

    assert [bake.wait() for bake in [start(*each) for each in enumerate(["1/2", "2/2", "1/1"])]] == [0] * 3
    done = bake(tmp_path / "jit", "s3://kernels/race", *TINY, **no_tools, AWS_ACCESS_KEY_ID="reader")
    assert counts(done) == [0, 2, 0] and "warning" not in done.err
    assert not any(SECRET.encode() in path.read_bytes() for path in (tmp_path / "jit").rglob("*") if path.is_file())


@pytest.mark.parametrize("user", ["reader", "nobody"])
def test_a_refusal_by_s3_is_one_warning(user, s3, baked):
    done = bake(baked, "s3://kernels/refused", *SMALL, AWS_ACCESS_KEY_ID=user)
    assert done.failed(1, "the cache is whole", "not uploaded").json["uploaded"] == 0 and SECRET not in done.err
    assert done.err.count("warning") == done.err.count("warning: the store s3://kernels/refused") == 1


def test_three_deployments_in_a_bucket(s3, baked, tmp_path):
    retire_one_by_one(Place(baked, tmp_path, "s3://kernels/fleet"))
    assert not any(each["size"] for each in s3.files.find("kernels/fleet", detail=True).values())


def test_a_mistyped_bucket_is_named(s3, baked, tmp_path):
    main("status", "--remote=s3://kernesl/x").failed(3, "s3://kernesl/x cannot be read")
    main("prune", "--remote=s3://kernesl/x").failed(3, "s3://kernesl/x cannot be read")
    (entries(folder := shutil.copytree(baked, tmp_path / "jit"))[-1] / "kernel.cubin").unlink()
    done = main(*SMALL, "--cache-dir", folder, "--remote=s3://kernesl/x", "--remote-read-only").ok()
    assert "warning: the store s3://kernesl/x does not exist" in done.err


def test_over_a_thousand_objects_and_a_server_that_dies_among_them(s3, tmp_path, caplog):
    """It comes last, since it ends the server."""
    objects = {f"entries/{number}": os.urandom(9 << 20 if number == 7 else 100) for number in range(1050)}
    store = Store(Remote("s3://kernels/x", False, timeout=60, patient=True))  # a busy machine is not what is tested

    def put(name):
        (file := tmp_path / name.replace("/", "-")).write_bytes(objects[name])
        return store.remote.put(f"v2/{name}", file)

    assert all(store.each(put, objects))
    assert {name: found.size for name, found in store.listing().items()} == {n: len(d) for n, d in objects.items()}
    assert store.each(partial(read, store), objects) == list(objects.values())

    store = Store(Remote("s3://kernels/x", False, timeout=3))

    def get(name):
        if name == "entries/100":
            s3.process.send_signal(signal.SIGKILL)
            time.sleep(0.1)
        return read(store, name)

    found = dict(zip(objects, store.each(get, objects), strict=True))
    assert all(data in (None, objects[name]) for name, data in found.items())
    assert found["entries/0"] and not found["entries/1049"] and caplog.text.count("the store s3://kernels/x") == 1
