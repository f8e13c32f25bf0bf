"""Pods with the plugin on and the real JITs, on the dry device: what they compile is seen, kept and shared."""

import json
import re
import shutil
from types import SimpleNamespace

import psutil
import pytest

from dgprecompile.core import gpus
from dgprecompile.dry_device.engine import engine_environment
from dgprecompile.engines import find_stack
from dgprecompile.host.processes import ChildProcesses
from scripts.live_server import products
from tests.dgprecompile.configs import TOY, write
from tests.dgprecompile.test_waiting import until
from tests.support import jit, paired_python, program, run, snapshot

pytestmark = pytest.mark.stack


def jits():
    """Those that a pod asks for besides Triton and DeepGEMM. The last is asked for after start-up."""
    return ["sglang", "flashinfer", "torch_compile", *["cute_dsl", "tilelang"] * (jit() == "new")]


def tuners():
    return ["triton", "triton", "torch_compile", *["flashinfer"] * (jit() == "new")]


class Fleet:
    """A deployment whose bake listed no kernel of the other JITs, so that its pods have all of them to learn."""

    def __init__(self, folder, children):
        self.folder, self.python, self.store = folder, paired_python("sglang"), folder / "store"
        self.flags = ["--model-path", write(folder, TOY, hidden_size=256), "--tp", "2"]
        (folder / "tiny.h").write_text("inline int answer() { return 42; }\n")
        (folder / "tiny.cu").write_text("__global__ void tiny() {}\n")
        stack = find_stack("sglang", gpus.parse("h200"))
        self.device = {**engine_environment(children, stack), "CUDA_HOME": stack.toolchain.home}
        self.device |= {"PATH": f"{self.python.parent}:{children.environment['PATH']}", "DGPRECOMPILE_MAX_M": 1}
        self.device |= {"TRITON_LIBCUDA_PATH": self.device["LIBRARY_PATH"], "TORCHINDUCTOR_COMPILE_THREADS": 1}
        self.same = {name: self.device[name] for name in ("TRITON_LIBCUDA_PATH", "TORCHINDUCTOR_COMPILE_THREADS")}
        listed = {name: {"keys": [], "not_covered": []} for name in ("triton", "sglang", "torch_compile")}
        listed["torch_compile"]["not_covered"] = ["every graph, since those of several GPUs are not stored"]
        env = {"HOME": folder / "baked", **self.same}
        program("as_rehearsed", self.flags[1], "--tp 2", json.dumps(listed), python=self.python, env=env)
        self.cli(folder / "baked", "bake", "--remote", self.store).ok()

    def cli(self, home, name, *words):
        if name in ("bake", "verify"):
            words = ["--all-jits", "--gpu=h200", "--max-m=1", *words, "--", "sglang", "serve", *self.flags]
        return run(self.python, "-m", "dgprecompile", name, "--json", *words, env={"HOME": home, **self.same})

    def pod(self, home, asks, before=(), **variables):
        (scratch := home.with_suffix(".tmp")).mkdir()
        env = {"HOME": home, "TMPDIR": scratch, "POD_ASKS": asks, "DGPRECOMPILE_EVENTS": scratch / "events"}
        device = [f"{name}={value}" for name, value in self.device.items()]
        words = [*before, "env", *device, self.python, "-m", "tests.programs.pod", *self.flags]
        done = run(*words, env={**env, **self.same, **variables})
        print(done.err)
        events = [json.loads(line) for line in (scratch / "events").read_text().splitlines()]
        misses = [event for event in events if event["event"] == "miss"]
        return SimpleNamespace(**done.last_json, log=done.err, events=events, misses=misses, home=home, scratch=scratch)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with ChildProcesses() as children:
        yield Fleet(tmp_path_factory.mktemp("fleet"), children)


@pytest.fixture(scope="module")
def canary(fleet):
    """It has an empty home, and may write to the store."""
    asks = " ".join(["triton", "tuning", "other_flags", *jits()[:-1], "ready", jits()[-1], "deep_gemm", "linger"])
    return fleet.pod(fleet.folder / "canary", asks, DGPRECOMPILE=1, DGPRECOMPILE_REMOTE=fleet.store)


@pytest.fixture
def home(canary, tmp_path):
    return shutil.copytree(canary.home, tmp_path / "home")


def test_each_jits_compile_is_an_event_and_a_late_one_is_counted(canary):
    assert "may not be seen" not in canary.log
    assert {(miss["jit"], miss["after_start"]) for miss in canary.misses} == {
        *((name, False) for name in ("triton", *jits()[:-1])),
        *((name, True) for name in (jits()[-1], "deep_gemm")),
    }
    names = {miss["jit"]: miss["kernel"] for miss in canary.misses if miss["kernel"] != "cuda_utils"}
    assert [names[name] for name in ("sglang", "flashinfer")] == ["tiny", "tiny"] and "transpose" in names["deep_gemm"]
    assert names["torch_compile"].endswith("doubled") and all(miss["seconds"] > 0 for miss in canary.misses)
    assert sum(miss["kernel"] == "fill" for miss in canary.misses) == 4
    counts = dict(re.findall(r'^dgprecompile_late_compiles_total{jit="(\w+)"} (\d+)', canary.metrics, re.MULTILINE))
    assert {name for name in counts if counts[name] != "0"} == {jits()[-1], "deep_gemm"} and counts["triton"] == "0"
    assert canary.log.count("after start-up") == 2


def test_the_start_is_accounted_for(canary):
    [start] = (event for event in canary.events if event["event"] == "start")
    assert all(start["parts"][part] > 0 for part in ("imports", "triton", *jits()[:-1]))
    assert sum(start["parts"].values()) == pytest.approx(start["seconds"], abs=0.02)
    assert re.search(r"dgprecompile: +[\d.]+ s  flashinfer\n", canary.log) and "a next start" in start["advice"][0]


def test_no_process_or_folder_of_ours_outlives_a_pod(canary):
    def is_over():
        ours = (process.info["environ"] or {} for process in psutil.process_iter(["environ"]))
        return not any(variables.get("HOME") == str(canary.home) for variables in ours)

    until(is_over)
    assert not [*canary.scratch.glob("dgprecompile-run-*"), *canary.scratch.glob("*/sidecar-*")]


def test_a_second_pod_compiles_and_times_only_what_had_other_flags(fleet, canary, tmp_path):
    before, store = snapshot(fleet.store), {"DGPRECOMPILE_REMOTE": fleet.store, "DGPRECOMPILE_REMOTE_READ_ONLY": 1}
    asks = f"triton tuning {' '.join(jits())} deep_gemm ready other_flags new linger"
    second = fleet.pod(tmp_path / "home", asks, DGPRECOMPILE=1, **store)
    assert (canary.timed, second.timed) == ([*tuners(), *["a graph's kernel"] * 2], [])
    assert [(miss["kernel"], miss["after_start"]) for miss in second.misses] == [("fill", True)] * 2
    assert snapshot(fleet.store) == before
    assert learned(fleet, second.home) == learned(fleet, canary.home) + 1


def test_a_second_pod_takes_the_end_of_inductors_search_and_not_its_beginning(fleet, tmp_path):
    variables = {"DGPRECOMPILE": 1, "DGPRECOMPILE_REMOTE": shutil.copytree(fleet.store, tmp_path / "store")}
    first = fleet.pod(tmp_path / "first", "descent ready linger", **variables)
    shutil.rmtree(first.home)  # a graph that a server compiled holds the path of its own choices
    second = fleet.pod(tmp_path / "second", "descent ready", **variables)
    assert (first.timed, second.timed, second.misses) == (["descent", 256], [256], [])


def learned(fleet, home):
    [record] = fleet.cli(home, "status").ok().json["learned"]
    return record["kernels"]


def test_error_refuses_what_the_bake_covers_and_warns_of_the_rest(fleet, canary, tmp_path):
    home = shutil.copytree(fleet.folder / "baked", tmp_path / "home")
    words = [fleet.python, "-m", "dgprecompile", "run", "--on-miss=error", "--gpu=h200", "--max-m=1", "--"]
    for library in canary.home.rglob("*triton/**/*.so"):  # which a real bake has
        shutil.copytree(library.parent, home / library.parent.relative_to(canary.home))
    pod = fleet.pod(home, "sglang deep_gemm triton tuning flashinfer", words)
    assert [name for name, _ in pod.refused] == ["sglang", "deep_gemm", "triton"] and pod.timed == tuners()
    assert "refused to compile triton's fill, which" in pod.log and "compiling flashinfer's tiny, which" in pod.log
    assert {miss["jit"] for miss in pod.misses if miss["refused"]} == {"sglang", "deep_gemm", "triton"}


def test_verify_sees_the_loss_of_what_was_learned_and_a_bake_forgets_it(fleet, home):
    fleet.cli(home, "bake").ok()
    before = learned(fleet, home)
    fleet.cli(home, "verify").ok()
    [module] = home.rglob("prebuilt/*/*/tiny.so")
    module.write_bytes(module.read_bytes() + b"?")
    fleet.cli(home, "verify").failed(1, "tiny.so does not match its checksum")
    fleet.cli(home, "bake").ok()
    assert learned(fleet, home) == before - 1
    fleet.cli(home, "bake", "--remote", fleet.store).ok()
    assert learned(fleet, home) == before


def test_export_and_prune_cover_it(fleet, home, tmp_path):
    fleet.cli(home, "bake").ok()
    count, other = learned(fleet, home), tmp_path / "other"
    fleet.cli(home, "prune", "--unused").ok()
    fleet.cli(home, "export", tmp_path / "archive").ok()
    fleet.cli(other, "import", tmp_path / "archive").ok()
    assert learned(fleet, other) == count
    [name] = {record["deployment"] for record in fleet.cli(other, "status").json["learned"]}
    fleet.cli(other, "prune", "--retire", name).ok()
    assert not products(other) and not list(other.rglob("choice.json"))


def test_a_store_keeps_it_for_as_long_as_its_deployment(fleet, canary, tmp_path):
    store, file = shutil.copytree(fleet.store, tmp_path / "store"), tmp_path / "fleet.toml"
    words = ["--remote", store, "--min-age=0", "--deployments", file]
    for flags, stays in (("--tp 2", True), ("--tp 1", False)):
        file.write_text(f'[[deployment]]\nmodel = "{fleet.flags[1]}"\nflags = "{flags}"\ngpu = "h200"\nmax_m = 1\n')
        fleet.cli(tmp_path, "prune", *words).ok()
        assert bool(list(store.glob("v2/learned/*"))) == bool(list(store.glob("v2/artifacts/*"))) == stays
        if stays:
            fleet.cli(tmp_path, "status", "--remote", store).ok()


@pytest.mark.parametrize(
    ("gib", "line", "seen"),
    [
        (8, "takes 13.5 GiB of free memory, and 8.0 GiB", {}),
        (14, "since memory is short", {"nice": 19, "variables": []}),
    ],
)
def test_the_bake_beside_a_server_keeps_within_its_memory(gib, line, seen, fleet, tmp_path):
    if psutil.virtual_memory().available < (gib + 1) << 30 or run("unshare", "-rm", "true").status:
        pytest.skip(f"needs {gib} GiB of free memory, and a mount namespace")
    (scratch := tmp_path / "tmp").mkdir()
    env = {"HOME": tmp_path, "TMPDIR": scratch, "POD_GIB": gib, "DGPRECOMPILE": 1, "RANK": 3, "CUDA_VISIBLE_DEVICES": 0}
    words = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none /sys/fs/cgroup && exec env "$@"', "sh"]
    words += [
        *(f"{name}={value}" for name, value in fleet.device.items()),
        fleet.python,
        "-m",
        "tests.programs.idle_pod",
    ]
    done = run(*words, *fleet.flags, env=env, timeout=200)
    assert done.last_json == {**seen, "children": 0, "has_our_file": False} and line in done.err, done.err
    until(lambda: [folder.name for folder in scratch.iterdir()] == ["dgprecompile-user-0"])
    assert "did not finish" not in fleet.cli(tmp_path, "status").out
