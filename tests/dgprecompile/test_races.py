"""Real processes that are killed, that race, and that may not write."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import MANIFESTS
from dgprecompile.host.toolchain import find_toolchain
from scripts import stress_kills, stress_support
from tests.support import SMALL, TINY, cli, entries, environment, in_a_mount, run, snapshot


def test_kills_leave_no_bad_entry_and_no_compiler(tmp_path):
    def compiling(seconds):
        return any("cicc" in line for line in stress_support.processes_under(tmp_path))

    moments = {
        signal.SIGINT: lambda seconds: seconds > 1,  # in discovery
        signal.SIGKILL: compiling,
        signal.SIGTERM: lambda seconds: len(entries(tmp_path)) >= 1,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(tmp_path))
        for number, is_time in moments.items():
            assert stress_kills.kill_once(tmp_path, ["bake", *SMALL], number, is_time) == (True, [])
    kept = len(entries(tmp_path))
    report = cli(*SMALL, "--cache-dir", tmp_path, "--json").ok().json
    assert (report["cached"], report["kernels"]) == (kept, len(entries(tmp_path))) and kept


def test_a_kill_while_nvcc_is_asked_for_its_headers_leaves_no_file(tmp_path):
    """An nvcc away from its toolkit is asked where they are, and makes temporary files even for that."""
    nvcc, scratch = tmp_path / "bin" / "nvcc", tmp_path / "scratch"
    for folder in (nvcc.parent, scratch):
        folder.mkdir()
    nvcc.write_text(
        '#!/bin/sh\n[ "$1" = --dryrun ] && touch "$TMPDIR/tmpxft" && exec kill -9 $PPID\n'
        f'exec "{find_toolchain().nvcc}" "$@"\n'
    )
    nvcc.chmod(0o755)
    done = cli("doctor", "--gpu=h200", env={"CUDA_HOME": tmp_path, "TMPDIR": scratch})
    assert (done.status, stress_support.strays(scratch)) == (-signal.SIGKILL, [])


_SIGNALLED = """
import atexit, os, shutil, signal, sys
from dgprecompile import cli

def stop():
    signal.raise_signal(signal.SIGTERM)

def remove(path, real=shutil.rmtree):
    real(path)
    try:
        stop()
    except BaseException:
        if sys.argv[1] == "replaced":
            os.close(-1)  # as rmtree does, if it is stopped just after it has closed a folder

if sys.argv[1] == "at exit":
    atexit.register(stop)
else:
    shutil.rmtree = remove
cli.main(["prune", "--cache-dir", sys.argv[2]])
"""


@pytest.mark.quick
@pytest.mark.parametrize("fate", ["replaced", "swallowed", "at exit"])
def test_a_signal_ends_a_command_whatever_becomes_of_its_exception(fate, tmp_path):
    (Cache(tmp_path).ours / "quarantine" / "entry").mkdir(parents=True)
    done = run(sys.executable, "-c", _SIGNALLED, fate, tmp_path).failed(-signal.SIGTERM)
    assert done.err == ("" if fate == "at exit" else "dgprecompile: stopped; finished kernels are kept\n")


@pytest.mark.parametrize("locks", ["work", "do nothing"])
def test_eight_bakes_at_once(locks, cache, tmp_path):
    """They race to rebuild one missing entry and one damaged one, and to write the manifest."""
    good = {entry.name: (entry / "kernel.cubin").read_bytes() for entry in entries(cache)}
    shutil.rmtree(cache / "dgprecompile")
    shutil.rmtree(entries(cache)[-1])
    (entries(cache)[-1] / "kernel.cubin").write_bytes(b"")
    env = {}
    if locks == "do nothing":
        run(
            "cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "flock.so", input="int flock() { return 0; }"
        ).ok()
        env = {"LD_PRELOAD": tmp_path / "flock.so"}
    command = [sys.executable, "-m", "dgprecompile", *SMALL, "--cache-dir", cache, "--json", "--jobs=1"]
    bakes = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment(env)) for _ in range(8)]
    compiled = [json.loads(bake.communicate()[0])["compiled"] for bake in bakes]
    assert [bake.returncode for bake in bakes] == [0] * 8
    assert sum(compiled) == 2 if locks == "work" else sum(compiled) > 2
    assert {entry.name: (entry / "kernel.cubin").read_bytes() for entry in entries(cache)} == good
    [manifest] = Cache(cache).files(MANIFESTS).values()
    assert set(manifest.sources) == set(good)


BAKE = f'"$PYTHON" -m dgprecompile {" ".join(TINY)} --cache-dir "$CACHE"'


def test_a_full_disk(tmp_path):
    script = (
        f'{BAKE}; echo "status $?"; ls -A "$CACHE/dgprecompile/staging"; mount -o remount,size=8m "$CACHE" && {BAKE}'
    )
    done = in_a_mount(tmp_path / "disk", "-t tmpfs -o size=24k none", script).ok()
    assert done.out.startswith("status 3\n1 shape, 2 kernels") and "repaired" not in done.out
    assert "No space left on device" in done.err and "Traceback" not in done.err


def test_a_full_temporary_folder(tmp_path):
    script = f'TMPDIR="$CACHE" "$PYTHON" -m dgprecompile {" ".join(TINY)} --cache-dir {tmp_path}/jit'
    in_a_mount(tmp_path / "disk", "-t tmpfs -o size=16k none", script).failed(3, "no space is left in", "TMPDIR")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become a user with no other processes")
@pytest.mark.parametrize("limit", [1, 2, 4])
def test_a_process_limit_is_named(limit):
    # The interpreter may be in root's home.
    reading = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    user = ["setpriv", f"--reuid={50000 + os.getpid() % 10000}", *reading]
    if not shutil.which("setpriv") or run(*user, "true").status:
        pytest.skip("needs setpriv")
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o777)
        bake = [sys.executable, "-B", "-m", "dgprecompile", *TINY, "--cache-dir", folder / "jit"]
        done = run("prlimit", f"--nproc={limit}", *user, *bake, env={"TMPDIR": folder})
        done.failed(3, f"cannot start another process or thread (ulimit -u is {limit})")
        assert not list(folder.glob("dgprecompile-*"))


def test_a_read_only_cache(cache):
    script = f'mount -o remount,ro,bind "$CACHE" && {BAKE} && {BAKE} --shape=normal:256x1024'
    done = in_a_mount(cache, '--bind "$CACHE"', script).failed(3, "Read-only file system")
    assert "0 compiled, 2 cached" in done.out


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_another_user_reads_a_cache_that_root_baked(cache):
    # The interpreter may be in root's home, so it finds DeepGEMM first, and then sees nothing but the cache.
    script = """
import os, sys, dgprecompile
from dgprecompile.pipeline import bake, targets
[wanted] = targets.group([dgprecompile.plan(shapes=["normal:256x512"], max_m=16, gpu="h200")])
os.chroot(sys.argv[1]); os.chdir("/"); os.setgid(65534); os.setuid(65534)
bake.deep_gemm.complete(targets.Cache("/"), [wanted], bake.Options(), baked := bake.Baked())
print(baked.compiled, [health.state for health in baked.inspections[0].health.values()])
"""
    cache.chmod(0o755)
    before = snapshot(cache)
    assert run(sys.executable, "-c", script, cache).ok().out == "set() ['sound', 'sound']\n"
    assert snapshot(cache) == before
