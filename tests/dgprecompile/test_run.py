import signal
import subprocess
import sys

import pytest

from dgprecompile.engines.command import read_command
from tests.dgprecompile.configs import TOY, write
from tests.support import cli, entries, run


@pytest.mark.parametrize(
    ("command", "engine", "flags"),
    [
        ("python3 -m sglang.launch_server --model-path M --tp 8", "sglang", "--model-path M --tp 8"),
        ("numactl -N 0 /opt/bin/sglang serve --model-path M", "sglang", "--model-path M"),
        ("vllm serve M -tp 8", "vllm", "M -tp 8"),
        ("python -u -m vllm.entrypoints.openai.api_server --model M", "vllm", "--model M"),
        ("python launch.py --model-path=M", "sglang", "--model-path=M"),
        ("python train.py --model resnet", None, ""),
    ],
)
@pytest.mark.quick
def test_the_servers_command_is_read(command, engine, flags):
    assert read_command(command.split()) == (engine, flags.split())


def test_run_bakes_then_becomes_the_server(tmp_path):
    server = tmp_path / "sglang"
    server.write_text('#!/bin/sh\necho "$SGLANG_DG_CACHE_DIR $DG_JIT_CACHE_DIR"; printf "%s|" "$@"; exit 7\n')
    server.chmod(0o755)
    model, jit = write(tmp_path, TOY), tmp_path / "jit"
    done = cli(
        "run", "--max-m=8", "--cache-dir", jit, "--", server, "serve", "--model-path", model, "--api-key", "$(x) y"
    )
    assert (done.status, done.out) == (7, f"{jit} {jit}\nserve|--model-path|{model}|--api-key|$(x) y|")
    assert "$(x)" not in done.err
    assert cli("--model", model, "--max-m=8", "--cache-dir", jit, "--json").json["compiled"] == 0 < len(entries(jit))


def test_signals_reach_the_server_and_the_monitor_goes_with_it(tmp_path):
    script = 'echo $$ "$DG_JIT_NVCC_COMPILER"; grep SigIgn /proc/self/status; exec sleep 60'
    command = [sys.executable, "-m", "dgprecompile", "run", "--on-miss=warn", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        pid, monitor = server.stdout.readline().split()
        ignored = int(server.stdout.readline().split()[1], 16)
        server.terminate()
        server.communicate(timeout=30)
    assert (int(pid), server.returncode) == (server.pid, -signal.SIGTERM)
    assert not ignored >> (signal.SIGPIPE - 1) & 1
    assert run("test", "-e", monitor).status == 1


@pytest.mark.quick
def test_run_refuses_what_cannot_work(tmp_path):
    cli("run", "--", "no-such-server").failed(2, "found no program")
    cli("run", "--cache-dir", tmp_path / "a $(b)", "--", "true").failed(2, "shell")
