"""The monitor's account of a start, its relay, and the turns that a server and a bake take."""

import json
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgprecompile.host.bytecode import compileall_command
from dgprecompile.host.resources import cores_beside_a_server
from dgprecompile.monitor import nvcc
from dgprecompile.monitor.relay import Relay
from dgprecompile.monitor.start_up import StartUp
from tests.support import program, run

pytestmark = pytest.mark.quick


def said(kind, time, pid=1, **details):
    return {"kind": kind, "time": time, "pid": pid, **details}


def compiled(began, time, pid=1, jit="triton", key="k"):
    return said("compiled", time, pid, jit=jit, kernel="fill", key=key, began=began)


def start_up(*messages):
    start = StartUp()
    for message in (said("facts", 0, began=0), *messages):
        start.hear(message)
    return start


def test_a_moment_counts_once_and_for_what_held_the_server_up():
    start = start_up(
        *(said("loading", 10, pid) for pid in (1, 2)),
        *(said("timed", 30, pid, part="weights", began=10) for pid in (1, 2)),
        {**compiled(12, 20, jit="deep_gemm"), "source": "plugin"},  # beside the weights
        *(compiled(32, 35), compiled(34, 37, pid=2), said("timed", 38, part="tuning", began=36)),
        said("timed", 40, part="graph capture", began=31),
        *(said("serving", 41, pid) for pid in (1, 2)),
    )
    assert start.has_just_ended(41) and not start.has_just_ended(42)
    expected = {"imports": 10, "weights": 20, "triton": 5, "tuning": 1, "graph capture": 3, "the rest": 2}
    assert list(start.parts().items()) == list(expected.items())
    assert start.advice() == ["this saves up to 5 s: dgprecompile bake --all-jits --gpu GPU -- SERVER COMMAND"]


@given(st.lists(st.tuples(st.sampled_from(["weights", "triton", "tuning"]), st.integers(-5, 70), st.integers(0, 30))))
def test_the_parts_add_up(spans):
    timed = (said("timed", began + seconds, part=part, began=began) for part, began, seconds in spans)
    start = start_up(said("loading", 9), *timed, said("serving", 60))
    assert start.has_just_ended(60) and sum(start.parts().values()) == start.seconds == 60


@pytest.mark.parametrize(
    ("messages", "before", "seconds"),
    [
        ([said("loading", 1, 2), said("serving", 12, 2)], None, 12),
        ([said("front end", 1, state="starting")], 14, 10),  # a node that has no HTTP server
        ([said("front end", 11, state="warming up"), said("front end", 30, state="ready")], None, 30),
    ],
)
def test_a_node_is_ready_with_its_last_rank_and_its_front_end(messages, before, seconds):
    start = start_up(said("loading", 1), said("serving", 10), *messages[:1])
    assert not start.has_just_ended(before or 99) and not start.is_over_for(1)
    for message in messages[1:]:
        start.hear(message)
    assert start.has_just_ended(99) and start.seconds == seconds and start.is_over_for(1)


def test_ranks_count_a_kernel_once_and_one_that_joins_is_not_late(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("DGPRECOMPILE_MONITOR", str(tmp_path / "journal"))
    monkeypatch.setenv("DGPRECOMPILE_EVENTS", str(tmp_path / "events"))
    relay = Relay(names_all=False)
    late = [compiled(5, 7), compiled(5, 7, pid=2), compiled(8, 9, pid=2, key="another variant")]
    for message in (compiled(1, 2, key="early"), said("serving", 3), *late, said("loading", 9, 3)):
        relay.hear(message)
    relay.hear(compiled(10, 11, pid=3, jit="sglang"))
    events = [json.loads(line) for line in (tmp_path / "events").read_text().splitlines()]
    misses = [(event["seconds"], event["after_start"]) for event in events if event["event"] == "miss"]
    assert misses == [(1, False), (2, True), (1, True), (1, False)]
    assert json.loads((tmp_path / "journal.counts").read_text()) == {"triton": 2}
    assert capfd.readouterr().err.count("compiled triton's fill after start-up") == 2


@pytest.mark.parametrize(("jit", "name"), [("deep_gemm", "gemm<1,a::b>"), ("trtllm", "gemm_256_512")])
def test_the_stand_in_reports_a_compile_whatever_its_source_holds(jit, name, tmp_path, monkeypatch):
    (real := tmp_path / "bin" / "nvcc").parent.mkdir()
    real.write_text('#!/bin/sh\necho code >"$3"')
    real.chmod(0o755)
    (source := tmp_path / "gemm_256_512_4711_42" / "kernel.cu").parent.mkdir()
    source.write_text('auto f = cast(&gemm<1, "a::b\\">);')
    (journal := tmp_path / "journal").touch()
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-O0  '%s'")
    nvcc.write_scripts(tmp_path, str(real), str(tmp_path), [])
    words = [nvcc.script_for(jit, tmp_path), source, "-o", tmp_path / "cubin"]
    run(*words, env={"DGPRECOMPILE_MONITOR": journal}).ok()
    messages = [json.loads(line) for line in journal.read_text().splitlines()]
    assert [(own["kind"], own["jit"], own["kernel"]) for own in messages] == [
        (kind, jit, name) for kind in ("compiling", "compiled", "built")
    ]
    assert messages[-1]["flags"] == nvcc.flags_digest()
    (tmp_path / "cubin").unlink()
    assert run(*words, env={"DGPRECOMPILE_MONITOR": tmp_path / "gone"}).ok().err == "" and (tmp_path / "cubin").exists()


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        ("server_first", {"builders": ["server"], "keys": ["kernel"]}),
        ("bake_first", {"builders": ["bake"], "keys": ["kernel"]}),
        ("impatient", {"builders": ["bake", "server"], "keys": ["kernel"]}),
        ("bake_dies", {"builders": ["bake", "server"], "keys": []}),
    ],
)
def test_neither_side_builds_what_the_other_has_begun(scenario, expected, tmp_path):
    assert program("turns", scenario, tmp_path, env={"HOME": tmp_path}, timeout=60) == expected


def test_a_quota_of_cores_is_mostly_left_to_the_server(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.delenv("MAX_JOBS", raising=False)
    assert cores_beside_a_server(tmp_path, tmp_path / "none") == 64
    (tmp_path / "cpu.max").write_text("1600000 100000")
    assert cores_beside_a_server(tmp_path, tmp_path / "none") == 7


def test_the_advised_command_writes_the_bytecode_that_was_lacking(tmp_path, monkeypatch):
    (package := tmp_path / "a site" / "an_engine").mkdir(parents=True)
    (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(package.parent)
    run("sh", "-c", compileall_command(["an_engine", "not_installed"]), env={"PYTHONPYCACHEPREFIX": None}).ok()
    assert compileall_command(["an_engine"]) is None
    assert compileall_command(["an_engine"], since=0).startswith(sys.executable)
