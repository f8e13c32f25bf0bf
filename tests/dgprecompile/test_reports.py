"""What tells an operator about the plugin: doctor, the line after a bake, and the events file."""

import json
import os

import pytest

from dgprecompile.core import events
from dgprecompile.core.variables import Variables
from dgprecompile.engines import ENGINES
from tests.recipes import other_user
from tests.support import SMALL, cli, engine_python, fake_nvcc


@pytest.mark.parametrize(
    ("engine", "version", "allowed", "phrase"),
    [
        ("sglang", "0.5.10.post1", None, "loads no plugins"),
        ("sglang", "0.5.11", None, None),
        ("sglang", "0.5.23", "", None),
        ("sglang", "0.5.23", "other, dgprecompile", None),
        ("sglang", "0.5.23", "other", "SGLANG_PLUGINS"),
        ("vllm", "0.26.0", None, None),
        ("vllm", "0.26.0", "other,dgprecompile", None),
        ("vllm", "0.26.0", "other, dgprecompile", "VLLM_PLUGINS"),
        ("vllm", "0.26.0", "", "VLLM_PLUGINS"),
    ],
)
@pytest.mark.quick
def test_what_leaves_the_plugin_out(engine, version, allowed, phrase):
    variables = Variables({} if allowed is None else {f"{engine.upper()}_PLUGINS": allowed})
    problem = ENGINES[engine].part("plugin").left_out(version, variables)
    assert phrase in problem if phrase else problem is None


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_doctor_says_whether_the_engine_will_load_the_plugin(engine, tmp_path):
    def check(allowed):
        env = {"CUDA_HOME": tmp_path, f"{engine.upper()}_PLUGINS": allowed}  # with no nvcc, it compiles nothing
        checks = cli("doctor", "--json", python=engine_python(engine), env=env).json["checks"]
        return next(f"{check['status']} {check['detail']}" for check in checks if check["name"] == "plugin")

    assert check(None).startswith("ok") and "will load it" in check("dgprecompile")
    assert check("other").startswith(f"warning {ENGINES[engine].title} will not load it")


def test_a_bake_says_how_to_start_the_server_and_leaves_an_event(baked, tmp_path):
    done = cli(*SMALL, "--cache-dir", baked, env={"DGPRECOMPILE_EVENTS": tmp_path / "events"}).ok()
    [line] = [line for line in done.err.splitlines() if "start the server with DGPRECOMPILE=1 " in line]
    assert "DGPRECOMPILE_MAX_M=128" in line and f"SGLANG_DG_CACHE_DIR={baked}," in line
    event = json.loads((tmp_path / "events").read_text())
    assert [event[key] for key in ("format", "event", "compiled", "cache_dir")] == [1, "bake", 0, str(baked)]


def test_the_monitors_misses_are_events_even_from_another_user(tmp_path):
    (tmp_path / "kernel.cu").write_text("auto f = cast(&some_kernel<1, 2>);")
    script = f'"$DG_JIT_NVCC_COMPILER" {tmp_path}/kernel.cu; true'
    env = {**fake_nvcc(tmp_path), "DGPRECOMPILE_EVENTS": tmp_path / "events"}
    cli("run", "--on-miss=error", "--", *other_user(), "sh", "-c", script, env=env).ok()
    event = json.loads((tmp_path / "events").read_text())
    assert [event[key] for key in ("event", "kernel", "source", "refused")] == [
        "miss",
        "some_kernel<1,2>",
        "monitor",
        1,
    ]


@pytest.mark.parametrize("name", ["pipe", "/dev/full", "no/folder", "."])
@pytest.mark.quick
def test_an_events_file_that_cannot_be_written_costs_one_warning(name, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    warnings = []
    monkeypatch.setenv("DGPRECOMPILE_EVENTS", str(tmp_path / name))
    monkeypatch.setattr(events, "_warned", False)
    monkeypatch.setattr(events.log, "warning", lambda *words: warnings.append(words))
    events.emit("load")
    events.emit("load")
    assert len(warnings) == 1
