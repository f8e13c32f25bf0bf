"""What a release stored opens whole. tests/data/RELEASE holds files as that release wrote them.

These tests use only what the manual documents, so that they hold however the code that stores things is arranged.
"""

import gzip
import importlib.metadata
import json
import shlex
import shutil
import sys
import tarfile

import pytest

import dgprecompile
from tests.support import (
    ROOT,
    TINY,
    cli,
    entries,
    fake_nvcc,
    forbidden_nvcc,
    in_a_mount,
    program,
    real_nvcc,
    run,
    snapshot,
)

DATA = ROOT / "tests" / "data"
LAST = DATA / "2487569"
UNCOMPARED = {"CUDA_HOME": "/nonexistent"}  # with no nvcc, `status` judges the files alone
NO_DISCOVERY = {"NVCC_CCBIN": "none"}  # which needs the host compiler
ANOTHER_DATE = '"$real" --version | sed "s/^Built on .*/Built on another day/"'

VLLM = "vllm: /home/you/model --max-num-batched-tokens 16 --max-num-seqs 1 --max-model-len 128"
REHEARSAL = b"52a726b03aa6a73168b11a1eae7d352e"  # the key of that deployment's
TRITON = ".triton/cache/UC7VXUCUNXSDXI6TSGJVF7PE5VF6VJ4U4SLBITNAS4LGEXXQKTPA"
PLAIN = {"deep_gemm": 2}, ["sglang: normal:256x512"]
ALL_JITS = {"deep_gemm": 3, "triton": 1, "vllm_registry": 1}, [VLLM]


def unpacked(file, folder):
    with tarfile.open(file) as tar:
        tar.extractall(folder, filter="data")
    return folder


def user(home):
    """Runs commands on the cache in that home folder."""
    where = ["--cache-dir", home / "jit", "--json"]
    return lambda *words: cli(*words, *where, env={"HOME": home, **UNCOMPARED})


def holdings(done):
    """The kernels of each JIT and the deployments, from the `status` of a cache that must be whole."""
    status = done.ok().json
    assert "warning" not in done.err and (status["unclaimed"], status["damaged_manifests"]) == (0, 0)
    assert not any(jit["missing"] or jit["corrupt"] for jit in status["jits"].values())
    kernels = {name: jit["kernels"] for name, jit in status["jits"].items() if jit["kernels"]}
    return kernels, [bake["deployment"] for bake in status["bakes"]]


def cubins(folder):
    return {(path.parent.name, path.read_bytes()) for path in folder.rglob("*.cubin")}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("file", "held"),
    [("d05c87b/cache.tar.gz", PLAIN), ("2487569/archive-1.tar.gz", PLAIN), ("2487569/archive-2.tar.gz", ALL_JITS)],
    ids=["d05c87b", "format 1", "format 2"],
)
def test_an_archive_is_imported_and_passed_on_whole(file, held, tmp_path):
    first, second, again = user(tmp_path / "first"), user(tmp_path / "second"), tmp_path / "again.tar.gz"
    assert first("import", DATA / file).ok().json["imported"] == held[0]["deep_gemm"]
    first("export", again).ok()
    second("import", again).ok()
    assert holdings(second("status")) == held
    assert cubins(tmp_path / "second") == cubins(unpacked(DATA / file, tmp_path / "stored"))
    assert (REHEARSAL in gzip.decompress(again.read_bytes())) == (held is ALL_JITS)


@pytest.mark.quick
def test_a_checksum_still_shows_damage(tmp_path):
    cubin = entries(unpacked(DATA / "d05c87b" / "cache.tar.gz", tmp_path / "jit"))[0] / "kernel.cubin"
    cubin.write_bytes(cubin.read_bytes() + b"\0")
    assert user(tmp_path)("status").failed(1, "does not match its checksum").json["corrupt"] == 1


@pytest.fixture
def you(tmp_path):
    """Runs commands with the stored home folder where it was, at /home/you. Its files are in `you.home`."""
    home = unpacked(LAST / "home.tar.gz", tmp_path / "you")
    (others := tmp_path / "others").mkdir()
    # Python and the checkout may be in /home too.
    mounts = f"""mount --rbind /home "{others}" && mount -t tmpfs none /home && ln -s "$CACHE" /home/you &&
        find "{others}" -mindepth 1 -maxdepth 1 ! -name you -exec ln -s {{}} /home/ ";" """

    def command(*words):
        script = f'{mounts} && "$PYTHON" -m dgprecompile {shlex.join(map(str, words))} --engine=vllm --json'
        return in_a_mount(home, '--bind "$CACHE"', script, {"HOME": "/home/you", **UNCOMPARED})

    command.home = home
    return command


@pytest.mark.quick
def test_a_home_folder_is_whole_and_has_nothing_to_prune(you, tmp_path):
    before = snapshot(you.home)
    assert holdings(you("status")) == ALL_JITS
    assert you("prune", "--unused").ok().json["items"] == []
    assert you("export", tmp_path / "archive").ok().json["other_kernels"] == 2
    assert REHEARSAL in gzip.decompress((tmp_path / "archive").read_bytes())
    assert before.items() <= snapshot(you.home).items()

    (you.home / TRITON / "fill.cubin").write_bytes(b"")
    assert you("status").failed(1).json["jits"]["triton"]["corrupt"] == 1


@pytest.mark.quick
def test_prune_knows_which_folders_of_other_jits_the_release_wrote(you):
    theirs = shutil.copytree(you.home / TRITON, (you.home / TRITON).with_name("THEIRS"))
    [inventory] = you.home.glob(".cache/vllm/deep_gemm/dgprecompile/jits/*.json")
    inventory.unlink()
    you("prune", "--unused").ok()
    assert [cubin.parent for cubin in theirs.parent.rglob("*.cubin")] == [theirs]


@pytest.mark.quick
def test_every_archive_in_a_store_opens(tmp_path):
    """Some are for a release of vLLM that is not here, so no bake would ask for them."""
    files = [
        path for path in unpacked(LAST / "store.tar.gz", tmp_path).glob("store/v1/*/*") if "index" not in path.parts
    ]
    for path in files:
        path.write_bytes(path.read_bytes().partition(b"\n")[2])
    command = user(tmp_path / "home")
    command("import", "--force", *files).ok()
    kernels, deployments = holdings(command("status"))
    assert (len(files), kernels, len(deployments)) == (11, {**ALL_JITS[0], "deep_gemm": 5}, 3)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("release", "plans"),
    [
        (
            "2487569",
            [
                ("sglang", "sm90:132", 8, 245760),
                ("vllm", "sm90:78", 4, 256),
                ("vllm", "sm100:148", 4, 256),
                ("sglang", "sm90:132", 2, 32768),
            ],
        ),
        (
            "d05c87b",
            [
                ("sglang", "sm90:132", 12, 25152),
                ("sglang", "sm100:148", 12, 30784),
                ("vllm", "sm90:114", 4, 32768),
                ("sglang", "sm90:78", 4, 1200),
                ("sglang", "sm90:132", 2, 600),
            ],
        ),
    ],
)
def test_a_deployments_file_gives_the_plans_that_it_gave(release, plans):
    described = cli("plan", "--json", "--deployments", DATA / release / "deployments.toml").ok().json["deployments"]
    assert [
        (made["engine"], made["architecture"], len(made["shapes"]), sum(shape["m_count"] for shape in made["shapes"]))
        for made in described
    ] == plans


@pytest.mark.quick
@pytest.mark.parametrize("release", ["2487569", "d05c87b"])
def test_a_recording_is_planned_and_can_be_added_to(release, tmp_path):
    stored, calls = (DATA / release / "recording.jsonl").read_bytes(), tmp_path / "calls.jsonl"
    calls.write_bytes(stored)
    cli("run", "--no-keep-going", "--record", calls, "--", "true").ok()
    made = dgprecompile.plan(replay=[calls], gpu="h200")
    assert [len(ms) for ms in made.requests.values()] == [16384] * 2
    assert made.gaps == () and calls.read_bytes().startswith(stored)


@pytest.fixture(scope="module")
def same_stack():
    """The stored kernels are hit only by the DeepGEMM and nvcc that made them."""
    if importlib.metadata.version("sgl-deep-gemm") != "0.2.3.post2":
        pytest.skip("needs the DeepGEMM that the release stored kernels for")
    if "Built on Wed_Aug_20_01:58:59_PM_PDT_2025" not in run(real_nvcc(), "--version").out:
        pytest.skip("needs the nvcc that the release stored kernels for")


def counts(done, *names):
    return [done.ok().json[name] for name in names]


@pytest.mark.parametrize("file", ["d05c87b/cache.tar.gz", "2487569/archive-1.tar.gz"])
def test_a_manifest_saves_discovery(file, same_stack, tmp_path):
    where = ["--cache-dir", tmp_path / "jit", "--json"]
    cli("import", DATA / file, *where).ok()
    assert counts(cli("bake", *TINY, *where, env=NO_DISCOVERY), "compiled", "cached") == [0, 2]


def test_a_store_fills_a_cache_and_its_index_outlasts_an_upgrade(same_stack, tmp_path):
    store = unpacked(LAST / "store.tar.gz", tmp_path) / "store"
    options, before = [*TINY, "--remote", store, "--remote-read-only", "--json"], snapshot(store)
    done = cli("bake", *options, "--cache-dir", tmp_path / "jit", env=NO_DISCOVERY)
    assert counts(done, "compiled", "fetched") == [0, 2] and "warning" not in done.err
    cli("verify", *TINY, "--cache-dir", tmp_path / "jit").ok()

    done = cli("bake", *options, "--cache-dir", tmp_path / "new", env=fake_nvcc(tmp_path, "exit 1", ANOTHER_DATE))
    assert counts(done, "compiled", "reused") == [0, 2] and snapshot(store) == before


def test_an_events_file_grows_by_events_with_the_same_keys(same_stack, dry, tmp_path):
    stored, events = (LAST / "events.jsonl").read_text(), tmp_path / "events.jsonl"
    events.write_text(stored)
    cache, env = unpacked(LAST / "archive-1.tar.gz", tmp_path / "jit"), {"DGPRECOMPILE_EVENTS": events}
    cli("bake", *TINY, "--cache-dir", cache, env=env).ok()
    program("load", cache, json.dumps({"shapes": ["normal:256x512"], "max_m": 16}), env={**dry(), **env})
    compile_one = f'"$DG_JIT_NVCC_COMPILER" {entries(cache)[0]}/kernel.cu; true'
    cli("run", "--on-miss=error", "--", "sh", "-c", compile_one, env=env).ok()

    def keys(text):
        lines = map(json.loads, text.splitlines())
        return {(line["format"], line["event"], key, type(value)) for line in lines for key, value in line.items()}

    assert events.read_text().startswith(stored) and keys(stored) <= keys(events.read_text()[len(stored) :])


@pytest.mark.stack
def test_a_cache_that_the_release_itself_bakes_here_is_hit(dry, tmp_path):
    """On any stack, since the released code comes out of the project's history."""
    if not shutil.which("git") or run("git", "archive", "-o", tmp_path / "tar", LAST.name).status != 0:
        pytest.skip(f"needs the commit {LAST.name} in the checkout's history")
    release, cache = unpacked(tmp_path / "tar", tmp_path / "release"), tmp_path / "jit"
    assert str(release) in run(sys.executable, "-c", "import dgprecompile as d; print(d.__file__)", cwd=release).out
    recording = LAST / "recording.jsonl"
    wanted = [*TINY, f"--replay={recording}", f"--cache-dir={cache}", "--json"]
    kernels = cli(*wanted, cwd=release).ok().json["kernels"]

    before, keywords = snapshot(cache), {"shapes": ["normal:256x512"], "replay": [str(recording)], "max_m": 16}
    assert counts(cli(*wanted, env=NO_DISCOVERY), "compiled", "cached") == [0, kernels]
    loaded = program("load", cache, json.dumps(keywords), env={**dry(), **forbidden_nvcc(tmp_path)})
    assert (loaded["loaded"], loaded["compiled"], loaded["compiled_while_loading"]) == (kernels, 0, [])
    assert before.items() <= snapshot(cache).items()

    upgraded = fake_nvcc(tmp_path, "exit 1", ANOTHER_DATE)
    assert cli(*wanted, env=upgraded).ok().json["compiled"] == 0, "its index gives the machine code"
