import json
import os
import signal
import subprocess
import sys

import pytest

from dgprecompile.core.variables import Variables
from dgprecompile.core.warmup import Shape
from dgprecompile.engines.command import read_command
from dgprecompile.pipeline.plugin_setup import read_additions
from tests.dgprecompile.configs import TOY, write
from tests.support import ROOT, cli, entries, run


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
    found = read_command(command.split())
    assert (found.engine, found.flags) == (engine, flags.split())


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


V3 = "deepseek-ai/DeepSeek-V3"


@pytest.fixture
def server(tmp_path):
    """Stands in for `vllm`, and prints the cache that it is given."""
    script = tmp_path / "vllm"
    script.write_text('#!/bin/sh\necho "started $DG_JIT_CACHE_DIR $MINE"\n')
    script.chmod(0o755)
    return script


@pytest.mark.parametrize(
    ("model", "env"), [("s3://bucket/model", {}), ("org/only-there", {"VLLM_USE_MODELSCOPE": "True"})]
)
@pytest.mark.quick
def test_a_model_that_only_the_engine_can_fetch(model, env, server, tmp_path):
    done = cli("run", "--cache-dir", tmp_path, "--", server, "serve", model, env={**env, "HF_HUB_OFFLINE": 1}).ok()
    assert done.out == f"started {tmp_path} \n" and "DGPRECOMPILE=1" in done.err


@pytest.mark.parametrize(
    ("options", "flags", "folder", "status"),
    [
        ([], ["-tp", 3], "jit", 2),
        ([], [], "jit", 3),
        (["--on-miss=error"], [], "jit", 3),
        (["--record", ROOT / "README.md"], [], "jit", 2),
        ([], [], "a b", 2),
        ([], [], "vllm/jit", 3),
    ],
)
@pytest.mark.quick
def test_keep_going_starts_the_server_after_any_failure(options, flags, folder, status, server, tmp_path):
    words = [*options, "--cache-dir", tmp_path / folder, "--", server, "serve", V3, *flags]
    no_nvcc = {"CUDA_HOME": tmp_path}
    assert "started" not in cli("run", *words, env=no_nvcc).failed(status).out
    done = cli("run", "--keep-going", *words, env=no_nvcc).ok()
    # A folder that cannot work is not forced on the server.
    assert done.out == f"started {tmp_path / folder if folder == 'jit' else ''} \n"
    assert "started all the same" in done.err


@pytest.mark.quick
def test_a_script_that_cannot_be_planned_still_starts(server, tmp_path):
    done = cli("run", "--cache-dir", tmp_path, "--", "sh", "-c", f"{server} serve {V3} -tp $(echo 8)").ok()
    assert done.out == f"started {tmp_path} \n" and "is not planned" in done.err
    done = cli("run", "--cache-dir", tmp_path, "--", "sh", "-c", f"{server} serve {V3}", env={"CUDA_HOME": tmp_path})
    assert done.ok().out == f"started {tmp_path} \n"


@pytest.mark.quick
def test_leading_variables_reach_the_server(server, tmp_path):
    done = cli("run", "--allow-empty", "--", "MINE=a b", f"DG_JIT_CACHE_DIR={tmp_path}", server).ok()
    assert done.out == f"started {tmp_path} a b\n"


@pytest.mark.quick
def test_a_dry_run_shows_all_and_does_nothing(server, tmp_path):
    words = ["--record", tmp_path / "calls", "--", "env", f"DG_JIT_CACHE_DIR={tmp_path}/jit", server, "serve", V3]
    words += ["-tp", "8", "--api-key", "hunter2"]
    text = cli("run", "--dry-run", *words).ok().out
    assert f"Would bake 8 shapes into {tmp_path}/jit" in text and "-tp 8 --api-key '***'" in text
    report = json.loads(cli("run", "--dry-run", "--json", *words).ok().out)
    assert (report["deployments"][0]["deployment"], report["command"][-1]) == (f"vllm: {V3} --tp 8", "***")
    assert list(tmp_path.iterdir()) == [server]


def plugin_variables(*options, env=None, before=()):
    out = cli("run", *options, "--", *before, "env", env=env).ok().out
    found = (
        line.removeprefix("DGPRECOMPILE").partition("=") for line in out.splitlines() if line[:12] == "DGPRECOMPILE"
    )
    return {name: value for name, _, value in found if name != "_ENVS"}


@pytest.mark.parametrize(
    ("options", "env", "before", "switch"),
    [
        ([], None, [], "1"),
        ([], "", [], "1"),
        ([], "0", [], "0"),
        ([], None, ["DGPRECOMPILE=0"], "0"),
        (["--on-miss=warn"], None, [], "1"),
        (["--on-miss=error"], None, [], None),
        (["--on-miss=error"], "1", [], "1"),
        (["--record=calls"], None, [], None),
        (["--record=calls"], None, ["DGPRECOMPILE=1"], "1"),
    ],
)
def test_when_run_turns_the_plugin_on(options, env, before, switch, tmp_path):
    options = [option.replace("calls", f"{tmp_path}/calls") for option in options]
    assert plugin_variables(*options, env={"DGPRECOMPILE": env}, before=before).get("") == switch


@pytest.mark.quick
def test_the_plugin_reads_back_the_options_of_run(tmp_path):
    recording, model = tmp_path / "my calls", write(tmp_path, TOY)
    options = ["--max-m=9", "--mode=fast", "--num-sms=100", "--num-sms=64", "--memory-budget=1MiB", "--keep-going"]
    options += ["--shape=masked:256x512x2", "--replay", recording, "--model", os.path.relpath(model, ROOT)]
    seen = plugin_variables(*options, env={"DGPRECOMPILE_MAX_M": 5})
    assert [seen[name] for name in ("_MAX_M", "_MODE", "_MEMORY_BUDGET")] == ["9", "fast", "1048576"]
    assert read_additions(Variables({f"DGPRECOMPILE{name}": value for name, value in seen.items()})) == {
        "model": str(model),
        "num_sms": [100, 64],
        "shapes": [Shape("masked", 256, 512, 2)],
        "replay": [str(recording)],
    }


@pytest.mark.quick
def test_run_warns_if_the_engine_leaves_the_plugin_out(server, tmp_path):
    words = ["run", "--cache-dir", tmp_path, "--", "VLLM_PLUGINS=other", server, "serve", "s3://bucket/model"]
    assert "will run its own sweep: VLLM_PLUGINS leaves" in cli(*words).ok().err
    assert "VLLM_PLUGINS" not in cli(*words, env={"DGPRECOMPILE": 0}).ok().err
