"""The store that a fleet shares: a folder, and real S3 and HTTP servers on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgprecompile import InputError
from dgprecompile.cache import remote as remotes
from dgprecompile.cache.remote import Remote, open_remote
from tests.seaweed import SECRET, s3_server
from tests.support import ROOT, SMALL, TINY, cli, entries, environment, forbidden_nvcc, program, snapshot


def counts(done, *names):
    return [done.ok().json[name] for name in names or ("compiled", "fetched", "uploaded")]


def bake(cache, remote, *options, **env):
    return cli(*options, "--cache-dir", cache, "--remote", remote, "--json", env=env)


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
        open_remote(url)
    assert "hunter2" not in str(raised.value)


@pytest.mark.quick
@given(data=st.binary(min_size=1, max_size=40), where=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_an_object_comes_back_whole_or_not_at_all(tmp_path_factory, data, where, bit):
    folder = tmp_path_factory.mktemp("objects")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(remotes, "_PART_BYTES", 16)
        assert Remote(str(folder), False).offer("a/b", lambda: data, ask=True)
    assert Remote(str(folder), True).get("a/b", bytes) == data
    places = [(path, at) for path in sorted(folder.rglob("*")) if path.is_file() for at in range(path.stat().st_size)]
    path, at = places[int(where * len(places))]
    path.write_bytes((whole := path.read_bytes())[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :])
    assert Remote(str(folder), True).get("a/b", bytes) in (None, data)
    path.write_bytes(whole[:at])
    assert Remote(str(folder), True).get("a/b", bytes) is None or whole[at:] == b"\n"


@pytest.mark.quick
def test_a_store_that_never_answers_is_given_up_once(monkeypatch, caplog):
    monkeypatch.setattr(remotes, "PATIENCE_SECONDS", 1)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0), backlog=64) as silent:
        store = Remote(f"http://127.0.0.1:{silent.getsockname()[1]}", False)
        assert store.each(lambda number: store.get(str(number), bytes), range(1000)) == [None] * 1000
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "no progress for 1 seconds" in warning


@pytest.mark.quick
def test_a_store_that_takes_no_uploads_is_still_read(tmp_path, caplog):
    store = Remote(str(tmp_path), False)
    assert store.offer("a", lambda: b"1", ask=True)
    assert not any(store.offer(f"a/{name}", lambda: b"2", ask=True) for name in "bc")
    assert store.get("a", bytes) == b"1" and caplog.text.count("takes no uploads") == 1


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
    assert counts(done) == [0, 0, 0] and SECRET not in done.err
    assert done.err.count("warning") == done.err.count("warning: the store s3://kernels/refused") == 1


def test_over_a_thousand_objects_and_a_server_that_dies_among_them(s3, monkeypatch, caplog):
    """It comes last, since it ends the server."""
    monkeypatch.setattr(remotes, "PATIENCE_SECONDS", 60)  # a busy machine is not what is tested
    objects = {f"many/{number}": os.urandom(9 << 20 if number == 7 else 100) for number in range(1050)}
    store = Remote("s3://kernels/x", False)
    for name in objects:
        store.distrust(name)
    assert all(store.each(lambda name: store.offer(name, lambda: objects[name], ask=False), objects))
    assert store.each(lambda name: store.get(name, bytes), objects) == list(objects.values())

    monkeypatch.setattr(remotes, "PATIENCE_SECONDS", 3)
    store = Remote("s3://kernels/x", False)

    def get(name):
        if name == "many/100":
            s3.process.send_signal(signal.SIGKILL)
            time.sleep(0.1)
        return store.get(name, bytes)

    found = dict(zip(objects, store.each(get, objects), strict=True))
    assert all(data in (None, objects[name]) for name, data in found.items())
    assert found["many/0"] and not found["many/1049"] and caplog.text.count("the store s3://kernels/x") == 1
