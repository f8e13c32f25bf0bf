"""Stores that are slow, busy, absent, hung or endless, and archives that unpack without end. All are on loopback."""

import gzip
import json
import os
import resource
import subprocess
import sys
import tarfile
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from dgprecompile.cache.manifests import MANIFESTS
from dgprecompile.cache.remote import Remote
from dgprecompile.cache.store import Store, Upload
from tests.dgprecompile.in_process import main
from tests.support import ROOT, SMALL, entries, environment, snapshot


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """No credentials and no proxy, and no client looks for a cloud's metadata server."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "GCE_", "CLOUDSDK_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.seen.append(self)
        with suppress(ConnectionError):
            self.server.answer(self)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def send(self, status, data=b"", pieces=None, **headers):
        self.send_response(status)
        for name, value in {**({} if pieces else {"Content-Length": len(data)}), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        for piece in (pieces or [data]) if self.command != "HEAD" else ():
            self.wfile.write(piece)


@contextmanager
def serving(answer):
    server_class = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 64})
    with server_class(("127.0.0.1", 0), Handler) as server:
        server.answer, server.seen, server.url = answer, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def files_of(folder, absent=404):
    def answer(request):
        path = folder / unquote(urlsplit(request.path).path)[unquote(urlsplit(request.path).path).rindex("/v") + 1 :]
        request.send(200, path.read_bytes()) if path.is_file() else request.send(absent)

    return answer


@pytest.fixture(params=["http", "s3", "gs"])
def url_for(request, monkeypatch):
    """Names a server as a web server, or as a public bucket."""
    if request.param == "gs":
        pytest.importorskip("gcsfs")

    def url(server):
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        return server.url if request.param == "http" else f"{request.param}://public"

    return url


@pytest.fixture(scope="module")
def filled(baked, tmp_path_factory):
    main("bake", *SMALL, "--cache-dir", baked, "--remote", folder := tmp_path_factory.mktemp("store")).ok()
    return folder


def read(store, name="object"):
    return store.read(name, Path.read_bytes, older=None)


def test_a_public_store_fills_a_cache_though_it_is_busy_at_first(baked, filled, url_for, tmp_path):
    def answer(request):
        is_first = [seen.path for seen in server.seen].count(request.path) == 1 and "shapes" in request.path
        is_listing = "prefix=" in request.path  # which a public bucket need not allow
        request.send(403 if is_listing else 503) if is_first or is_listing else files_of(filled)(request)

    with serving(answer) as server:
        done = main(*SMALL, "--cache-dir", tmp_path, "--remote", url_for(server), "--remote-read-only", "--json").ok()
    assert done.json["fetched"] == len(entries(baked)) and "warning" not in done.err
    assert not any(request.headers["Authorization"] for request in server.seen)


def test_a_steady_download_may_outlast_the_limit(url_for):
    piece = os.urandom(1 << 17)

    def answer(request):
        pieces = (time.sleep(0.1) or piece for _ in range(15))
        request.send(200, pieces=pieces) if "object" in request.path else request.send(404)

    with serving(answer) as server:
        store = Store(Remote(url_for(server), True, timeout=60))
        assert read(store, "absent") is None  # which imports the client
        store.remote.timeout = 1
        assert read(store) == piece * 15


@pytest.mark.quick
def test_a_request_may_queue_for_longer_than_the_limit_while_others_are_answered():
    def answer(request, turn=threading.Lock()):  # noqa: B008
        with turn:
            time.sleep(0.1)
            request.send(200, b"1")

    with serving(answer) as server:
        store = Store(Remote(server.url, True, timeout=1))
        assert store.each(lambda number: read(store, str(number)), range(16)) == [b"1"] * 16


def test_a_busy_bucket_gets_every_upload_though_the_library_gives_up_on_some(monkeypatch):
    """It turns away every question about an object, and each one's first upload."""
    objects, refused, stored = {f"entries/{n}": lambda: b"1" for n in range(20)}, set(), set()

    def answer(request):
        request.rfile.read(int(request.headers["Content-Length"] or 0))
        name = request.path.partition("/v2/")[2]
        if name in objects and (request.command == "HEAD" or name not in refused):
            refused.update([name] * (request.command == "PUT"))
            request.send(503)
        elif request.command == "PUT":
            stored.add(name)
            request.send(200)
        else:
            request.send(404) if name else request.send(200, b"<ListBucketResult/>")

    monkeypatch.setattr(Handler, "protocol_version", "HTTP/1.1")  # which answers `Expect: 100-continue`
    with serving(answer) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        store = Store(Remote("s3://public", False, timeout=60, patient=True))
        made = MANIFESTS.decode((ROOT / "tests" / "data" / "manifest-1.json").read_bytes()).fingerprint
        written = store.push(Upload("chat", "sglang", made, "", {}, list(objects), {}), objects)
    assert written == refused == objects.keys() <= stored and not store.lacking


@pytest.mark.quick
def test_a_store_that_refuses_what_it_lacks_still_gives_what_it_has(tmp_path):
    (tmp_path / "v2").mkdir()
    (tmp_path / "v2" / "object").write_bytes(b"1")
    with serving(files_of(tmp_path, absent=403)) as server:
        store = Store(Remote(server.url, True))
        assert [read(store, str(number)) for number in range(20)] == [None] * 20 and read(store) == b"1"


@pytest.mark.quick
def test_a_hung_folder_is_given_up_once(tmp_path, caplog):
    (tmp_path / "v2").mkdir()
    os.mkfifo(hung := tmp_path / "v2" / "object")
    store = Store(Remote(str(tmp_path), False, timeout=0.2))
    assert read(store) is None and read(store) is None and not store.remote.put("v2/more", Path(__file__))
    assert caplog.text.count("has sent nothing for 0.2 seconds") == 1
    hung.write_bytes(b"")  # which ends the thread that was abandoned


@pytest.mark.quick
@pytest.mark.parametrize("patient", [False, True], ids=["server", "bake"])
def test_only_a_bake_waits_longer_for_a_large_upload(patient, tmp_path):
    (source := tmp_path / "large").write_bytes(bytes(8 << 20))
    os.mkfifo(slow := tmp_path / "object")
    remote = Remote(str(tmp_path), False, 0.1, patient)
    (reader := threading.Timer(0.6 if patient else 20, slow.read_bytes)).start()
    assert remote.put("object", source) == patient
    reader.cancel()
    patient or slow.read_bytes()  # which ends the thread that was abandoned


def test_a_mistyped_folder_is_named_on_a_reader(cache, tmp_path):
    (entries(cache)[0] / "kernel.cubin").unlink()
    done = main("plan", "--kernels", *SMALL, "--cache-dir", cache, "--remote", tmp_path / "stoer").ok()
    assert "stoer does not exist" in done.err and not (tmp_path / "stoer").exists()


def test_an_incomplete_upload_fails_a_bake_but_not_a_reader(baked, filled, tmp_path):
    (tmp_path / "v2").mkdir()
    (tmp_path / "v2" / "shapes").touch()
    options = [*SMALL, "--cache-dir", baked, "--remote", tmp_path, "--json"]
    done = main(*options).failed(1, "the cache is whole", "takes no uploads")
    assert done.json["exit_status"] == 1 and main(*options, "--remote-read-only").ok()
    (tmp_path / "v2" / "shapes").unlink()
    main(*options).ok()
    assert {path.relative_to(tmp_path) for path in snapshot(tmp_path)} == {
        path.relative_to(filled) for path in snapshot(filled)
    }


@pytest.mark.quick
@pytest.mark.parametrize("where", ["url", "netrc", "redirect"])
def test_no_password_leaves_this_machine_over_plain_http(where, tmp_path, monkeypatch, caplog):
    """The other host does not exist. Its requests end at a proxy on loopback."""
    (tmp_path / "netrc").write_text("default login me password hunter2\n" * (where != "url"))
    with (
        serving(lambda request: request.send(401)) as proxy,
        serving(lambda request: request.send(302, Location="http://store.invalid/there")) as near,
    ):
        for name, value in {"NETRC": tmp_path / "netrc", "http_proxy": proxy.url, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, str(value))
        url = {"url": "http://me:hunter2@store.invalid", "netrc": "http://store.invalid", "redirect": near.url}[where]
        assert read(Store(Remote(url, True))) is None
    [request] = proxy.seen
    assert request.path.startswith("http://store.invalid/") and "authorization" not in str(request.headers).lower()
    assert [bool(seen.headers["Authorization"]) for seen in near.seen] == [True] * (where == "redirect")
    assert "no password is sent over plain HTTP" in caplog.text and "hunter2" not in caplog.text


def measured(*words):
    """Run a command, which must keep within 10 seconds of CPU and 600 MiB."""

    def limit():
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
        resource.setrlimit(resource.RLIMIT_FSIZE, (24 << 20, 24 << 20))

    # The peak that a child inherits from this process is forgotten only in its own `status` file.
    code = "import atexit, sys; atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr)); "
    command = [sys.executable, "-c", f"{code}from dgprecompile.cli import main; main()", *map(str, words)]
    done = subprocess.run(command, env=environment(), cwd=ROOT, capture_output=True, text=True, preexec_fn=limit)
    assert int(done.stderr.partition("VmHWM:")[2].split()[0]) < 600 << 10
    return done.returncode, done.stderr


def test_a_store_that_answers_without_end_is_given_up(url_for):
    with serving(lambda request: request.send(200, pieces=iter(lambda: bytes(1 << 20), None))) as server:
        store = Store(Remote(url_for(server), True, timeout=60))
        assert store.each(lambda number: read(store, str(number)), range(200)) == [None] * 200
        assert len(server.seen) <= 16 and "runs on past" in store.remote.failure
        status, said = measured("status", "--remote", store.remote.url)
    assert status == 3 and "runs on past" in said


@pytest.mark.parametrize("members", [1, 96])
def test_an_archive_of_3_gib_is_refused_before_it_is_unpacked(members, tmp_path):
    """As an earlier release wrote them, with no total in the index. Gzip streams may be joined, so it is made fast."""
    size, zeros = (3 << 30) // members, gzip.compress(bytes(32 << 20), 1)
    names = [f"jits/triton/KEY/{number}.cubin" for number in range(members)]
    checksum = "83ee47245398adee79bd9c0a8bc57b821e92aba10f5f9ade8a5d1fae4d8c4302"  # of 32 MiB of zeros
    index = json.dumps({"format": 2, "sha256": dict.fromkeys(names, checksum)}).encode().ljust(1 << 14)

    def header(name, size):
        (member := tarfile.TarInfo(name)).size = size
        return member.tobuf()

    with (tmp_path / "large.tar.gz").open("wb") as stream:
        stream.write(gzip.compress(header("dgprecompile-archive.json", len(index)) + index))
        for name in names:
            stream.write(gzip.compress(header(name, size)) + zeros * (size >> 25))
    status, said = measured("import", tmp_path / "large.tar.gz", "--cache-dir", tmp_path / "jit")
    assert status == 2 and "more than the limit" in said and not (tmp_path / "jit").exists()


def as_google(objects):
    """As much of Cloud Storage's JSON API as a store uses."""

    def answer(request):
        url = urlsplit(request.path)
        name, query = unquote(url.path.partition("/o/")[2]), parse_qs(url.query)
        prefix = query.get("prefix", [""])[0]

        def described(name):
            return {"name": name, "size": str(len(objects[name])), "updated": "2026-01-01T00:00:00.000Z"}

        if "/b/kernels/" not in url.path or (name and name not in objects):
            request.send(404)
        elif request.command == "POST":
            body = request.rfile.read(int(request.headers["Content-Length"]))
            _, about, content, _ = body.split(b"--" + request.headers.get_boundary().encode())
            objects[name := json.loads(about.partition(b"\n\n")[2])["name"]] = content.partition(b"\n\n")[2][:-1]
            request.send(200, json.dumps(described(name)).encode(), **{"Content-Type": "application/json"})
        elif request.command == "DELETE":
            del objects[name]
            request.send(204)
        elif "alt" in query:
            request.send(200, objects[name])
        else:
            found = (
                described(name) if name else {"items": [described(n) for n in list(objects) if n.startswith(prefix)]}
            )
            request.send(200, json.dumps(found).encode(), **{"Content-Type": "application/json"})

    return answer


def test_a_bucket_on_google_is_reached_through_a_proxy(baked, tmp_path, monkeypatch):
    pytest.importorskip("gcsfs")
    with serving(as_google(objects := {})) as proxy, serving(lambda request: request.send(400)) as direct:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", direct.url)
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        where, kernels = ["--remote=gs://kernels/x", "--json"], len(entries(baked))
        done = main(*SMALL, "--cache-dir", baked, *where).ok().json
        assert done["uploaded"] == main(*SMALL, "--cache-dir", tmp_path, *where).ok().json["fetched"] == kernels
        assert [each["kernels"] for each in main("status", *where).ok().json["deployments"]] == [kernels]
        main("status", "--remote=gs://kernesl/x").failed(3, "cannot be read")
        main("prune", "--retire", *done["names"], "--min-age=0", *where).ok()
    assert objects == {} and direct.seen == []
