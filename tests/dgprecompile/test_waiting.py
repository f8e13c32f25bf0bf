"""The cache lock, and the miss monitor of a server that outlives its launcher."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import ROOT, cli, environment, fake_nvcc, run

HOLD = """
import sys
from dgprecompile.cache.lock import bake_lock
from dgprecompile.cache.local import Cache
from dgprecompile.cli.output import start_logging
start_logging()
with bake_lock(Cache(sys.argv[1])):
    print("in", flush=True)
    sys.stdin.read()
"""


def hold(cache, env=None):
    command, pipe = [sys.executable, "-c", HOLD, cache], subprocess.PIPE
    holder = subprocess.Popen(command, cwd=ROOT, env=environment(env), stdin=pipe, stdout=pipe)
    assert holder.stdout.readline() == b"in\n"
    return holder


@pytest.mark.quick
def test_a_stuck_holder_is_named_and_passed(tmp_path):
    with hold(tmp_path) as holder:
        done = run(sys.executable, "-c", HOLD, tmp_path, env={"DGPRECOMPILE_LOCK_TIMEOUT": 1}, input="", timeout=30)
    assert f"(process {holder.pid} on {socket.gethostname()}) still holds the lock" in done.ok().err
    assert run(sys.executable, "-c", HOLD, tmp_path, input="").ok().err == ""


def test_a_killed_holder_blocks_nobody_where_flock_is_missing(tmp_path):
    source = "#include <errno.h>\nint flock() { errno = ENOSYS; return -1; }"
    run("cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "flock.so", input=source).ok()
    env = {"LD_PRELOAD": tmp_path / "flock.so"}
    with hold(tmp_path, env) as holder:
        holder.kill()
    (tmp_path / "dgprecompile" / "lock").write_text("1\nanother-host\n")
    assert run(sys.executable, "-c", HOLD, tmp_path, env=env, input="", timeout=30).ok().err == ""
    script = "import symm_guard; print(symm_guard.run_once_per_node(int, timeout=5))"
    assert run(sys.executable, "-c", script, env=env).ok().out == "True\n"


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


SERVER = """
echo $$ "$DG_JIT_NVCC_COMPILER" >started
sleep 1
echo '(&gemm<1>);' >kernel.cu
"$DG_JIT_NVCC_COMPILER" kernel.cu
echo "status $?" >&2
exec sleep 60
"""


@pytest.mark.parametrize("how", ["", "setsid"])
def test_the_monitor_outlives_the_launcher_but_not_the_server(how, tmp_path):
    (tmp_path / "server").write_text(SERVER)
    log, launcher = tmp_path / "log", f"cd {tmp_path}; : >log; {how} sh server >>log 2>&1 &"
    # This returns only once nothing holds the launcher's stderr.
    cli("run", "--on-miss=warn", "--", "sh", "-c", launcher, env=fake_nvcc(tmp_path, "true"), timeout=30).ok()
    until(lambda: "status" in log.read_text())
    pid, monitor = (tmp_path / "started").read_text().split()
    try:
        assert "status 0" in log.read_text()
        until(lambda: "compiling gemm<1>, which is not in the cache" in log.read_text())
    finally:
        os.kill(int(pid), signal.SIGKILL)
    until(lambda: not Path(monitor).parent.exists())
