import json
import signal
import subprocess
import sys

import pytest

from dgprecompile import InputError, plan
from dgprecompile.recording import prepare, read_recording
from dgprecompile.serving.command import read_command
from tests.dgprecompile.configs import TOY, write
from tests.support import cli, entries, program, run

OWN_CALLS = [sys.executable, "-m", "tests.programs.own_calls"]


def on(device, *command):
    """Only the program goes on the dry device, not dgprecompile."""
    return ["--", "env", *(f"{name}={value}" for name, value in device.items()), *command]


@pytest.mark.stack
def test_record_replay_and_catch_a_miss(device, tmp_path):
    calls, where = tmp_path / "calls.jsonl", ["--cache-dir", tmp_path / "jit"]
    first = cli(
        "run", "--record", calls, "--on-miss=warn", "--cache-dir", tmp_path / "first", *on(device, *OWN_CALLS, 1, 1, 5)
    ).ok()
    assert first.err.count("dgprecompile: compiling") == len(entries(tmp_path / "first")) == 2
    assert "compiling sm90_fp8_gemm_1d2d_impl<" in first.err
    lines = [json.loads(line) for line in calls.read_text().splitlines()[1:]]
    assert [line["settings"] for line in lines] == [{}, {"num_sms": 64}] * 2
    assert lines[2]["args"][0][1] == {"dtype": "float32", "shape": [5, 4], "strides": [1, 8]}

    assert cli("bake", "--replay", calls, "--max-m=100", *where, "--json").ok().json["compiled"] > 2
    served = cli("run", "--on-miss=error", *where, *on(device, *OWN_CALLS, 1, 23, 100)).ok()
    assert "not in the cache" not in served.err
    if not device:
        assert served.last_json["results"] == [[512, 256]] * 3

    before = entries(tmp_path / "jit")
    caught = cli("run", "--on-miss=error", *where, *on(device, *OWN_CALLS, "--unplanned", 1))
    assert caught.status == 1
    assert "dgprecompile: refused to compile sm90_fp8_gemm_1d2d_impl<cute::UMMA::Major::K,0,384,768" in caught.err
    assert entries(tmp_path / "jit") == before


@pytest.fixture(scope="module")
def recording(dry, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    seen = program("own_calls", "--record", folder / "calls", 3, 9, env={**dry(), "DG_JIT_CACHE_DIR": folder})
    assert not seen["wrapped"], "the context manager left its wrappers behind"
    return (folder / "calls").read_bytes()


def ms_seen(path):
    return sorted((function, list(ms)) for function, ms in read_recording(path).calls.values())


def test_a_cut_off_last_line_loses_only_that_line(recording, tmp_path):
    path = tmp_path / "calls"
    for cut in (2, 30, 150):
        path.write_bytes(recording[:-cut])
        assert [ms for _, ms in ms_seen(path)] == [[3, 9], [3]]
    prepare(path)
    with path.open("ab") as stream:
        stream.write(recording)
    assert [ms for _, ms in ms_seen(path)] == [[3, 9], [3, 9]]


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        (b"m_grouped_bf16_gemm_nt_masked", b"_build_module", "expected one of DeepGEMM's kernel functions"),
        (b'"num_sms"', b'"system"', "found the setting 'system'"),
        (b'"num_sms":64', b'"num_sms":"x"', "SM count"),
        (b'"format":1,"function"', b'"format":2,"function"', "upgrade"),
        (b'"bfloat16"', b'"cuda"', "expected a tensor"),
        (b"[3,512]", b"[-3,512]", "expected sizes and strides"),
        (b'"args":[', b'"args":[],"rest":[', "too few arguments|expected a tensor|not in"),
        (b'"gpu"', b"gpu", "line 2: found no JSON"),
    ],
)
def test_a_recording_is_only_data(old, new, phrase, recording, tmp_path):
    assert old in recording
    (tmp_path / "calls").write_bytes(recording.replace(old, new))
    with pytest.raises(InputError, match=phrase):
        plan(replay=[tmp_path / "calls"])


def test_recording_never_overwrites_another_file(tmp_path):
    (tmp_path / "notes").write_text("mine")
    cli("run", "--record", tmp_path / "notes", "--", "true").failed(2, "is not a recording")
    assert (tmp_path / "notes").read_text() == "mine"


def test_recording_keeps_the_users_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    done = cli("run", "--record", tmp_path / "calls", "--", sys.executable, "-c", "", env={"PYTHONPATH": tmp_path})
    assert done.ok().out == "mine\nmine\n"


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


def test_run_refuses_what_cannot_work(tmp_path):
    cli("run", "--", "no-such-server").failed(2, "found no program")
    cli("run", "--cache-dir", tmp_path / "a $(b)", "--", "true").failed(2, "shell")
