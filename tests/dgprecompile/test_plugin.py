"""The plugins in the real engines, on the dry device: servers of two ranks, under `dgprecompile run`."""

import json
import re
from types import SimpleNamespace

import pytest

from tests.dgprecompile.configs import TOY, write
from tests.support import cli, entries, on, paired_python

pytestmark = pytest.mark.stack

# Each with a phrase of its warning. NAME@RANK fails on that rank alone.
FAILURES = {
    "importing": "ModuleNotFoundError",
    "patching": "this release has no",
    "patching@1": "this release has no",
    "bad_max_m": "DGPRECOMPILE_MAX_M is 'many'",
    "planning": "KeyError: 'injected'",
    "planning@0": "KeyError: 'injected'",
    "baking@0": "ZeroDivisionError: injected",
    "reading@1": "AttributeError: injected",
    "loading@1": "OutOfMemoryError: injected",
}
# These go the same way in both engines.
MORE_FAILURES = {
    "plugin_off@1": "rank 1 did not come",
    "bad_switch": "DGPRECOMPILE is 'maybe'",
    "bad_budget@1": "DGPRECOMPILE_MEMORY_BUDGET",
    "bad_num_sms": "DGPRECOMPILE_NUM_SMS",
    "bad_replay": "/no/such/recording",
    "pointing@1": "RuntimeError: injected",
    "baking": "ZeroDivisionError: injected",
    "bake_dies": "the process that bakes has died (status 1)",
    "read_only": "DGPRECOMPILE_MAX_M is 'many'",
    "unwritable": "cannot write to",
    "reading": "AttributeError: injected",
    "loading": "OutOfMemoryError: injected",
}
WARNINGS = {**FAILURES, **MORE_FAILURES, "no_nvcc": "found no nvcc"}  # SGLang itself dies with no nvcc
MONITORS = r"ready in |\d s  |saves|no bytecode|not started by|after start-up|may not be seen|late_compiles"
COMMON = ["healthy", "unknown_model", "miss", "first_use@1", "engine_error@1", "strict@1", "strict_patch"]
SCENARIOS = {
    "sglang": [*COMMON, *FAILURES, *MORE_FAILURES, "unforeseen", "lost_events"],
    "vllm": [*COMMON, *FAILURES, "no_nvcc", "miss_shared", "sm120", "sm80"],
}


@pytest.fixture(scope="module")
def servers(dry, tmp_path_factory):
    """`servers(engine)(scenario)` is what that server left behind. Each engine is imported only once."""
    folders = {}

    def start(engine):
        python = paired_python(engine)
        folder = folders[engine] = tmp_path_factory.mktemp(engine)
        options = ["--model", write(folder, TOY), "--engine", engine, "--cache-dir", folder / "jit", "--max-m=16"]
        options += ["--shape=normal:256x512", "--shape=normal:384x512", *["--num-sms=130"] * (engine == "sglang")]
        command = on(dry(), python, "-m", "tests.programs.plugin", engine, folder, *SCENARIOS[engine])
        print(
            cli("run", *options, *command, python=python, env={"HF_HUB_OFFLINE": 1, "VLLM_NO_USAGE_STATS": 1}).last_json
        )

    def read(engine, scenario):
        if engine not in folders:
            start(engine)
        folder = folders[engine] / scenario
        texts = {name: (folder / name).read_text() for name in ("log", "events", "metrics") if (folder / name).exists()}
        print(texts["log"])
        lines = [line for line in texts["log"].splitlines() if "dgprecompile: " in line]
        monitor = [line for line in lines if re.search(MONITORS, line)]
        events = [json.loads(line) for line in texts.get("events", "").splitlines()]
        return SimpleNamespace(
            ranks=[json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)],
            lines=[line for line in lines if line not in monitor],
            monitor=monitor,
            events=[event for event in events if event["event"] != "start"],
            starts=of_kind(events, "start"),
            late=re.findall(r'^dgprecompile_late_compiles_total{jit="deep_gemm"} (.*)', texts.get("metrics", ""), re.M),
            baked=[entry.name for entry in entries(folders[engine] / "jit")],
            cache=folder / "jit",
        )

    return read


@pytest.fixture(params=SCENARIOS)
def server(request, servers):
    return lambda scenario: servers(request.param, scenario)


def of_kind(events, kind):
    return [event for event in events if event["event"] == kind]


def test_under_run_it_loads_what_was_baked_and_says_so_once(server):
    seen = server("healthy")
    assert seen.ranks == [{"returned": "weights", "loaded": seen.baked, "swept": False}] * 2
    [line] = seen.lines
    # The engine's own formatter puts the time first.
    assert re.search(
        rf"\d\d:\d\d.* loaded {len(seen.baked)} DeepGEMM kernels from {seen.cache} in .* \(0 compiled\)", line
    )
    assert sorted((e["format"], e["event"], e["rank"], e["loaded"]) for e in seen.events) == [
        (1, "load", rank, len(seen.baked)) for rank in range(2)
    ]
    assert seen.late == ["0.0"]
    [start] = seen.starts
    assert start["parts"]["deep_gemm"] > 0 and "not started by an engine's command" in start["advice"][-1]
    assert sum("ready in" in line for line in seen.monitor) == 1 and "may not be" not in "".join(seen.monitor)


def test_an_unknown_model_has_its_shapes_read(server):
    seen = server("unknown_model")
    assert [(len(rank["loaded"]), rank["swept"], rank["swept_new"]) for rank in seen.ranks] == [(2, False, False)] * 2
    assert sum("no plan for this model" in line for line in seen.lines) == 1


def test_unforeseen_shapes_are_baked_and_only_late_ones_counted(servers):
    seen = servers("sglang", "unforeseen")
    for rank in seen.ranks:
        # The planned layers have K = 512, the unforeseen one 768; each K has a layout kernel of its own.
        assert (sum("transpose" in entry for entry in rank["loaded"]), rank["swept"], rank["swept_new"]) == (2, 0, 0)
    assert any("compiling DeepGEMM kernels: 0 of" in line for line in seen.lines)
    at_launch, late = (event["compiled"] for event in of_kind(seen.events, "bake"))
    assert at_launch + late == len(entries(seen.cache)) - len(seen.baked)
    assert re.findall(r"\(([1-9]\d*) compiled", "".join(seen.lines)) == [str(at_launch), str(late)]
    misses = [(event["source"], event["after_start"]) for event in of_kind(seen.events, "miss")]
    assert (misses, seen.late) == ([("plugin", False)] * at_launch + [("plugin", True)] * late, [f"{late}.0"])


@pytest.mark.parametrize(("engine", "scenario"), [("sglang", "miss"), ("vllm", "miss"), ("vllm", "miss_shared")])
def test_deep_gemms_own_compile_is_counted_and_a_strangers_is_not(engine, scenario, servers):
    seen = servers(engine, scenario)
    [event] = of_kind(seen.events, "miss")
    assert (event["jit"], event["after_start"], seen.late) == ("deep_gemm", True, ["1.0"])
    assert "transpose" in event["kernel"] and f"compiled {event['kernel']} after start-up" in seen.monitor[-1]


@pytest.mark.parametrize(
    ("engine", "scenario"), [(e, s) for e, all_of in SCENARIOS.items() for s in all_of if s in WARNINGS]
)
def test_after_a_failure_every_rank_sweeps_and_one_warns(engine, scenario, servers):
    seen = servers(engine, scenario)
    assert [(rank.get("returned"), rank.get("swept")) for rank in seen.ranks] == [("weights", True)] * 2
    [line] = seen.lines
    assert "falling back" in line and WARNINGS[scenario] in line
    if not scenario.startswith(("importing", "bad_switch", "plugin_off")):  # where no plugin is there to write
        assert [event["event"] for event in seen.events] == ["fallback"] * 2


def test_after_a_failure_at_first_use_every_rank_sweeps_new_shapes(server):
    seen = server("first_use@1")
    assert [(rank["swept"], rank["swept_new"]) for rank in seen.ranks] == [(False, True)] * 2
    assert ["ZeroDivisionError: injected" in line for line in seen.lines] == [False, True]


def test_the_engines_own_error_passes_through(server):
    healthy, failed = server("engine_error@1").ranks
    assert failed == {"raised": 'ValueError: invalid literal for int() with base 10: "the engine\'s own"'}
    assert healthy["swept"]


def test_strict_raises_on_every_rank(server):
    other, failed = (rank["raised"] for rank in server("strict@1").ranks)
    assert failed.startswith("InputError: DGPRECOMPILE_MODE is 'slow'") and f"rank 1 failed: {failed}" in other
    assert all(rank["raised"].startswith("SystemExit") for rank in server("strict_patch").ranks)


def test_events_that_cannot_be_written_do_no_harm(servers):
    seen = servers("sglang", "lost_events")
    assert [(bool(rank["loaded"]), rank["swept"]) for rank in seen.ranks] == [(True, False)] * 2
    assert sum("events are lost" in line for line in seen.lines) == 2


def test_capability_12(servers):
    seen = servers("vllm", "sm120")
    assert all(any("sm120" in entry for entry in rank["loaded"]) for rank in seen.ranks)
    assert sum(" loaded " in line for line in seen.lines) == 1


def test_a_gpu_without_deep_gemm_is_left_alone(servers):
    seen = servers("vllm", "sm80")
    assert (seen.ranks, seen.lines) == ([{"returned": "weights", "loaded": []}] * 2, [])
