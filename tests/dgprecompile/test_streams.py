"""Links, pipes and devices in place of files, and streams that are closed or full."""

import gzip
import io
import stat
import sys
import tarfile

import pytest

from tests.support import RELEASED, ROOT, archived, cli, run

ARCHIVE = RELEASED / "cache.tar.gz"


@pytest.fixture
def tiny(tmp_path):
    """Two real kernels and their manifest."""
    with tarfile.open(ARCHIVE) as tar:
        tar.extractall(tmp_path / "jit", filter="data")
    return tmp_path / "jit"


def shell(script, cache):
    env = {"PYTHON": sys.executable, "CACHE": cache, "PYTHONPATH": ROOT}
    define = 'dg() { "$PYTHON" -m dgprecompile "$@" --cache-dir "$CACHE"; }; '
    return run("sh", "-c", define + script, env=env, cwd=cache.parent, timeout=60, errors="replace")


@pytest.mark.parametrize(
    "script",
    [
        "echo old >out; ln -s out link; dg export link && test -L link",
        "ln -s out link; dg export link && test -L link",
        "mkfifo pipe; timeout 20 cat pipe >out & dg export pipe && wait && test -p pipe",
        "dg export - --json >out && test ! -e ./-",
        "dg export /dev/fd/1 | cat >out",
        "dg export /dev/fd/1 >out",
        "dg export /dev/fd/3 3>&1 >/dev/null | cat >out",
        "dg export ./- && mv ./- out",
    ],
)
@pytest.mark.quick
def test_export_writes_through(script, tiny, tmp_path):
    shell(script, tiny).ok()
    assert archived(tmp_path / "out") == archived(ARCHIVE)


@pytest.mark.quick
def test_export_leaves_a_device_in_place(tiny, tmp_path):
    if run("mknod", tmp_path / "null", "c", 1, 3).status or run("cat", tmp_path / "null").status:
        pytest.skip("needs the right to make a device")
    cli("export", tmp_path / "null", "--cache-dir", tiny).ok()
    assert stat.S_ISCHR((tmp_path / "null").stat().st_mode)


@pytest.mark.quick
def test_import_reads_stdin(tiny, tmp_path):
    assert shell("dg export - | (CACHE=new; dg import - --force --json)", tiny).ok().json["imported"] == 2
    shell("echo no | dg import -", tiny).failed(2, "the standard input is cut off")
    shell("dg import - - </dev/null", tiny).failed(2, "Give it once")


@pytest.mark.parametrize(
    ("script", "status", "phrase"),
    [
        ("dg run -- true >&-", 0, "nothing is baked"),
        ("dg status 2>&- <&-", 0, "2 kernels"),
        ("dg status 2>/dev/full", 0, "2 kernels"),
        ("dg status --json >/dev/full", 3, "stdout: No space left on device"),
        ("dg import none --json >/dev/full", 2, "cannot be read"),
        ("dg export - >/dev/full", 3, "stdout: No space left on device"),
        ("dg export - >&-", 2, "stdout is closed"),
        ("mkfifo p; exec 3<>p 4>p 3<&-; dg status >&4", 1, "stdout: Broken pipe"),
    ],
)
@pytest.mark.quick
def test_streams_that_are_closed_or_full(script, status, phrase, tiny):
    shell(script, tiny).failed(status, phrase)


@pytest.mark.quick
def test_an_archive_is_refused_without_being_held_in_memory(tiny, tmp_path):
    (tmp_path / "large").write_bytes(gzip.compress(bytes(10 << 20)) * 50)
    shell("ulimit -v 200000; dg import large", tiny).failed(2, "more data than its members account for")


@pytest.mark.quick
def test_running_out_of_memory(tiny, tmp_path):
    with tarfile.open(tmp_path / "large", "w:gz", compresslevel=1) as tar:
        index = tarfile.TarInfo("dgprecompile-archive.json")
        index.size = len(lists := b"[" + b"[]," * (5 << 20) + b"[]]")
        tar.addfile(index, io.BytesIO(lists))
    shell("ulimit -v 200000; dg import large", tiny).failed(3, "ran out of memory (ulimit -v is 200000)")
