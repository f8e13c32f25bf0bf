"""The other JITs' builds keep to MAX_JOBS, to the memory and to a time limit, and say what they are doing."""

import json
import logging
import os
import subprocess
from contextlib import suppress

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgprecompile.host.resources import default_jobs
from dgprecompile.host.slots import Slots
from dgprecompile.rehearsal.building import BuildTracker, Heartbeat
from dgprecompile.rehearsal.stage.builds import Forks

pytestmark = pytest.mark.quick

GIB = 1 << 30


@pytest.fixture
def run_build(tmp_path, monkeypatch):
    """`run_build(work)` gives the MAX_JOBS of each attempt at a build of 12 sources, and its failures."""
    monkeypatch.delenv("MAX_JOBS", raising=False)
    monkeypatch.setattr("dgprecompile.rehearsal.stage.limits.memory_for_jobs", lambda: -(tmp_path / "full").exists())

    def run(work=lambda jobs: None, memory=1000 * GIB, seconds=None, ranks=1):
        def build():
            with (tmp_path / "attempts").open("a") as attempts:
                print(os.environ["MAX_JOBS"], file=attempts)
            work(int(os.environ["MAX_JOBS"]))
            return [tmp_path / "made"]

        (tmp_path / "attempts").touch()
        slots = Slots(str(tmp_path / "slots"), 8, memory + psutil.Process().memory_info().rss)
        tracker = BuildTracker({"flashinfer": tmp_path}, slots, lambda *_: None, seconds=seconds)
        for _ in range(ranks):
            with (tmp_path / "events").open("wb", buffering=0) as events:
                settings = json.loads(json.dumps(tracker.settings))
                builds = Forks(settings, lambda **event: events.write(json.dumps(event).encode() + b"\n"))
                worked = builds.now("flashinfer", "large", build, 12, 4 * GIB)()
            for line in (tmp_path / "events").read_text().splitlines():
                tracker.hear(json.loads(line))
        outcome = tracker.outcomes["flashinfer"]
        assert worked == (outcome.keys == {"made"}) == (not outcome.failed)
        return list(map(int, (tmp_path / "attempts").read_text().split())), outcome.failed

    return run


def hang(folder, then=":"):
    """A compiler that never ends, in a session of its own as under ninja."""
    subprocess.run(["sh", "-c", f"setsid sleep 600 & echo $! >pid; {then}; wait"], cwd=folder, check=True)


def has_ended(folder):
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(int((folder / "pid").read_text()))
        return process.status() == psutil.STATUS_ZOMBIE or not psutil.wait_procs([process], 10)[1]
    return True


@pytest.mark.parametrize(("value", "jobs"), [("3", 3), (" 2 ", 2), ("99", 8), ("0", 8), ("", 8), ("all", 8)])
def test_max_jobs_is_obeyed(value, jobs, run_build, tmp_path, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", value)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)))
    assert run_build() == ([jobs], [])
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 1 << 40}))
    assert default_jobs(tmp_path, tmp_path / "self") == jobs


@pytest.mark.parametrize(("gib", "compilers"), [(14, 3), (1, 1), (-1, 1)])
def test_a_build_has_as_many_compilers_as_fit(gib, compilers, run_build):
    assert run_build(memory=gib * GIB) == ([compilers], [])


@given(st.integers(1, 64), st.integers(1, 999), st.lists(st.tuples(st.integers(1, 300), st.integers(1, 9)), max_size=9))
def test_builds_that_hold_slots_together_fit_in_the_memory(jobs, memory, builds):
    slots, held, running = Slots("", jobs, memory), 0, []
    for sources, each in builds:
        compilers, taken = slots.fit(sources, each)
        assert 1 <= compilers <= min(sources, taken) and taken <= jobs
        if held + taken <= jobs:
            held, running = held + taken, running + [each] * compilers
    assert len(running) <= 1 or sum(running) <= memory


def test_a_build_goes_on_with_fewer_compilers_before_memory_runs_out(run_build, tmp_path):
    def work(jobs):
        (tmp_path / "full").unlink(missing_ok=True)
        if jobs > 2:
            hang(tmp_path, "touch full")

    assert run_build(work) == ([8, 4, 2], []) and has_ended(tmp_path)


def test_a_build_that_failed_is_not_run_again_for_the_next_rank(run_build):
    assert run_build(lambda jobs: 1 / 0, ranks=2) == ([8], ["large: ZeroDivisionError: division by zero"])


def test_a_killed_compiler_is_tried_with_fewer_and_then_explained(run_build):
    def work(jobs):
        raise RuntimeError("Ninja build failed.\nnvcc error   : 'cicc' died due to signal 9 (Kill signal)")

    attempts, [failure] = run_build(work)
    assert attempts == [8, 4, 2, 1] and "memory runs out" in failure


@pytest.mark.parametrize("seconds", [0, 1])
def test_a_build_is_stopped_at_its_limit(seconds, run_build, tmp_path):
    stopped = f"large: stopped after {seconds} s, by DGPRECOMPILE_BUILD_TIMEOUT"
    assert run_build(lambda jobs: hang(tmp_path), seconds=seconds) == ([8] * seconds, [stopped])
    assert not seconds or has_ended(tmp_path)


def test_a_rehearsal_is_never_quiet_for_30_seconds(monkeypatch, caplog):
    clock = [0]
    monkeypatch.setattr("dgprecompile.rehearsal.building.time", type("Time", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(logging.getLogger("dgprecompile"), "propagate", True)
    caplog.set_level(logging.INFO, "dgprecompile")
    tracker = BuildTracker({}, Slots("", 1, GIB), lambda *_: None)
    heartbeat = Heartbeat(tracker)
    events = {
        25: [{"jit": "flashinfer", "asked": 0, "name": "fused_moe_90"}, {"began": 0}],
        26: [{"jit": "triton", "asked": 1, "name": "fill"}],
    }
    for clock[0] in range(61):
        for event in events.get(clock[0], ()):
            tracker.hear(event)
        heartbeat.beat("warming up" if clock[0] < 50 else "done")
    assert caplog.messages == [
        "the rehearsal is warming up",
        "the rehearsal is warming up; building flashinfer's fused_moe_90 for 15 s, with 1 more to end",
        "building flashinfer's fused_moe_90 for 35 s, with 1 more to end",
    ]
