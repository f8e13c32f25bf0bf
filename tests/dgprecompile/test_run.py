import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from dgprecompile.core.variables import Variables
from dgprecompile.core.warmup import Shape
from dgprecompile.engines.command import read_command
from dgprecompile.pipeline.plugin_setup import read_additions
from tests.dgprecompile.configs import TOY, write
from tests.support import ROOT, SMALL, cli, compiles, entries, fake_nvcc, run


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
def test_run_refuses_what_cannot_work():
    cli("run", "--", "no-such-server").failed(2, "found no program")
    cli("run", "--on-miss=maybe", "--", "true").failed(2, "--on-miss")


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
    ("options", "flags", "status"), [([], ["-tp", 3], 2), ([], [], 3), (["--record", ROOT / "README.md"], [], 2)]
)
@pytest.mark.quick
def test_the_server_starts_after_any_failure(options, flags, status, server, tmp_path):
    words = [*options, "--cache-dir", tmp_path / "jit", "--", server, "serve", V3, *flags]
    no_nvcc = {"CUDA_HOME": tmp_path}
    assert "started" not in cli("run", "--no-keep-going", *words, env=no_nvcc).failed(status).out
    done = cli("run", *words, env=no_nvcc).ok()
    assert done.out == f"started {tmp_path / 'jit'} \n" and "started all the same" in done.err


@pytest.mark.parametrize(
    ("options", "model", "outcome"),
    [
        (["--on-miss=error"], f"{V3} --tp 3", "stopped"),
        (["--on-miss=error", "--keep-going"], f"{V3} --tp 3", "warns"),
        (["--on-miss=warn", "--record", ROOT / "README.md"], f"{V3} --tp 3", "warns"),
        (["--on-miss=error", "--keep-going"], "s3://bucket/model", "warns"),
        (["--on-miss=error", "--keep-going", *SMALL], "s3://bucket/model", "warns"),
        (["--on-miss=error"], "s3://bucket/model", "refuses"),
        (["--on-miss=error", "--keep-going", *SMALL], None, "refuses"),
        (["--on-miss=error", "--keep-going"], None, "warns"),
        (["--on-miss=error"], "PLAIN --new-flag", "incomplete"),
        (["--on-miss=error", "--allow-partial"], "PLAIN --new-flag", "refuses"),
        (["--on-miss=error", "--keep-going"], "PLAIN --new-flag", "warns"),
        (["--on-miss=error", "--keep-going"], "PLAIN", "refuses"),
    ],
)
def test_compiles_are_refused_only_where_that_is_safe_or_insisted_on(options, model, outcome, cache, tmp_path):
    server = tmp_path / "sglang"
    server.write_text('#!/bin/sh\necho "$DG_JIT_CACHE_DIR $DGPRECOMPILE"; "$DG_JIT_NVCC_COMPILER" /dev/null/k.cu >&2\n')
    server.chmod(0o755)
    plain = write(tmp_path, {name: value for name, value in TOY.items() if name != "quantization_config"})
    flags = ["serve", "--model-path", *model.replace("PLAIN", str(plain)).split()] if model else []
    done = cli("run", *options, "--cache-dir", cache, "--", server, *flags, env=fake_nvcc(tmp_path, "true"))
    expected = {"stopped": (2, ""), "incomplete": (1, ""), "warns": (0, f"{cache} 1\n"), "refuses": (1, f"{cache} \n")}
    assert (done.status, done.out) == expected[outcome]
    assert ("dgprecompile: compiling" in done.err) == (outcome == "warns")


def test_the_monitor_stands_before_the_nvcc_that_the_command_names(tmp_path):
    [(name, nvcc)] = fake_nvcc(tmp_path, "true").items()
    call = f'"${name}" /dev/null/k.cu'
    done = cli("run", "--on-miss=warn", "--", "env", f"{name}={nvcc}", "sh", "-c", call).ok()
    assert "dgprecompile: compiling" in done.err and "not monitored" not in done.err and len(compiles(tmp_path)) == 1
    assert "not monitored" in cli("run", "--on-miss=warn", "--", "sh", "-c", f"{name}={nvcc} python3 -V").ok().err


@pytest.mark.quick
def test_a_script_with_no_shebang_starts_though_the_result_is_lost(server, tmp_path):
    server.write_text('echo "started $1" >&2; exit 7\n')
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as broken:
        command = [sys.executable, "-m", "dgprecompile", "run", "--json", "--", server, "a b"]
        done = subprocess.run(command, stdout=broken, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 7 and "this result is lost" in done.stderr and done.stderr.endswith("started a b\n")


@pytest.mark.quick
def test_a_config_of_only_comments_does_not_stop_the_server(server, tmp_path):
    (config := tmp_path / "flags.yaml").write_text("# nothing yet\n")
    done = cli("run", "--cache-dir", tmp_path, "--", server, "serve", "s3://bucket/model", "--config", config)
    assert done.ok().out == f"started {tmp_path} \n"


def as_pid_1():
    if not shutil.which("unshare") or run("unshare", "-rpf", "true").status != 0:
        pytest.skip("needs a PID namespace")
    return ["unshare", "-rpf", "--kill-child", "--mount-proc", sys.executable]


SIGNAL_WHILE_IMPORTING = """
import os, runpy, sys
sys.addaudithook(lambda event, details: event == "import" and details[0] == "click" and os.kill(1, 15))
runpy.run_module("dgprecompile", run_name="__main__")
"""


@pytest.mark.quick
def test_pid_1_ends_at_an_early_sigterm():
    done = run(*as_pid_1(), "-c", SIGNAL_WHILE_IMPORTING, "run", "--", "echo", "started")
    assert (done.status, done.out) == (128 + signal.SIGTERM, "")


WAITS_FOR_ALL = """
import os, sys, time
os.posix_spawn(os.environ["DG_JIT_NVCC_COMPILER"], ["nvcc", sys.argv[1]], os.environ)
try:
    while True:
        os.wait()
except ChildProcessError:
    while not os.path.exists(events := os.environ["DGPRECOMPILE_EVENTS"]) or not os.path.getsize(events):
        time.sleep(0.01)
    print(os.getpid())
"""


def test_pid_1_can_wait_for_all_its_children_under_the_monitor(tmp_path):
    (source := tmp_path / "kernel.cu").write_text("(&gemm<1>);")
    env = {**fake_nvcc(tmp_path, "true"), "DGPRECOMPILE_EVENTS": tmp_path / "events", "TMPDIR": tmp_path}
    words = ["-m", "dgprecompile", "run", "--on-miss=warn", "--", sys.executable, "-c", WAITS_FOR_ALL, source]
    done = run(*as_pid_1(), *words, env=env, timeout=30).ok()
    assert done.out == "1\n" and "compiling gemm<1>, which is not in the cache" in done.err


@pytest.mark.quick
def test_a_script_that_cannot_be_planned_still_starts(server, tmp_path):
    done = cli("run", "--cache-dir", tmp_path, "--", "sh", "-c", f"{server} serve {V3} -tp $(nproc)").ok()
    assert done.out == f"started {tmp_path} \n" and "nothing is baked for the model" in done.err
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
