"""`--all-jits`: a real engine's caches through every command."""

import json
import os
import shutil
from pathlib import Path

import pytest

from dgprecompile.cache.artifacts import files_in, seal_for
from dgprecompile.core.switches import MEND_VARIABLE
from dgprecompile.engines.vllm import graphs
from dgprecompile.jits import vllm_registry
from dgprecompile.jits.inductor.generated import sources_in
from dgprecompile.jits.protocol import SEAL
from dgprecompile.jits.sources import checksum, is_whole
from dgprecompile.pipeline.server_folders import place_other_jits
from tests.dgprecompile.configs import TOY, write
from tests.recipes import build_image, open_to_all, other_user
from tests.support import cli, engine_python, jit, paired_python, run, snapshot

FLAGS = "--attention-backend=TRITON_ATTN --max-num-batched-tokens=16 --max-num-seqs=1 --max-model-len=128"
FLAGS += " -cc.cudagraph_mode=NONE"

# Its real modules take minutes, and need more headers than nvcc brings.
NO_FLASHINFER = {"VLLM_USE_FLASHINFER_SAMPLER": 0, "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": 0}

GRAPHS = ".cache/vllm/torch_compile_cache"
HIT = {"loaded": 1, "compiled": 0, "pieces": 0, "misses": 0, "kernels": 0}


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    """A real engine's caches. `vllm(home, ...)` runs a command for a user with that home."""
    folder = tmp_path_factory.mktemp("all-jits")
    # The older vLLM has no FlashInfer, whose all-reduce takes many minutes to build, so it is the one with two ranks.
    ranks = 1 + (jit() == "old")
    option, flags = ("--all-jits", "--multi-gpu-graphs")[ranks - 1], [*FLAGS.split(), f"-tp={ranks}"]
    server = [option, "--gpu=h200", "--max-m=16", "--", "vllm", "serve", write(folder, TOY), *flags]

    def command(home, name, *words, flags="", **variables):
        env = {"HOME": home, "HF_HUB_OFFLINE": 1, **NO_FLASHINFER, **variables}
        words = [*words, *server, *flags.split()] if name in ("bake", "verify") else words
        return cli(name, "--json", *words, python=paired_python("vllm"), env=env)

    def serve(home, *more, before=(), **variables):
        """Start the last rank with the real torch.compile, on a copy of the model."""
        env = {"HOME": home, "HF_HUB_OFFLINE": 1, "SERVED_RANK": ranks - 1, **NO_FLASHINFER, **variables}
        model = shutil.copytree(folder / "model", folder / "elsewhere", dirs_exist_ok=True)
        return run(*before, paired_python("vllm"), "-m", "tests.programs.graph_server", model, *flags, *more, env=env)

    command.serve, command.ranks = serve, ranks
    command.first, command.home = command(folder / "home", "bake").ok().json["jits"], folder / "home"
    return command


@pytest.fixture
def home(vllm, tmp_path):
    """Another user's, who has imported those caches."""
    exported = vllm(vllm.home, "export", tmp_path / "archive").ok().json
    imported = vllm(tmp_path / "home", "import", tmp_path / "archive").ok().json
    others = sum(vllm.first[name]["kernels"] for name in ("triton", "torch_compile", "vllm_registry"))
    assert exported["other_kernels"] == imported["other_imported"] == others
    return tmp_path / "home"


def kernels(home):
    return sorted((home / ".triton" / "cache").glob("*/*.cubin"))


def test_a_second_bake_does_nothing(vllm):
    triton, before = vllm.first["triton"], snapshot(vllm.home)
    assert triton["compiled"] == triton["kernels"] == len(list(Path(triton["folder"]).glob("*/dgprecompile.json")))
    assert {"kernel_unified_attention"} <= {path.stem for path in kernels(vllm.home)}
    assert vllm.first["torch_compile"]["not_covered"] == ["timing the candidates of its kernels"]
    assert vllm.first["sglang"]["skipped"] == "it is not installed"
    again = vllm(vllm.home, "bake").ok()
    assert again.json["jits"]["triton"] == {**triton, "compiled": 0, "cached": triton["kernels"]}
    assert "rehearsing" not in again.err and snapshot(vllm.home) == before


def test_imported_caches_are_whole_in_their_new_place(vllm, home):
    assert not any(bytes(vllm.home) in path.read_bytes() for path in home.rglob("__grp__*"))
    assert vllm(home, "bake").ok().json["jits"]["triton"]["compiled"] == 0
    [note] = (home / ".cache" / "vllm" / "modelinfos").glob("*Qwen3ForCausalLM.json")
    assert json.loads(note.read_text())["modelinfo"]["architecture"] == "Qwen3ForCausalLM"
    folders = {"TRITON_CACHE_DIR": f"{home}/.triton/cache", "TORCHINDUCTOR_CACHE_DIR": f"{home}/{GRAPHS}"}
    for set_by_torch in ({}, {"TORCHINDUCTOR_CACHE_DIR": "/tmp/torchinductor_user"}):
        assert place_other_jits("vllm", {"HOME": str(home), **set_by_torch})[0] == folders
    assert place_other_jits("vllm", {"HOME": str(home / "empty")}) == ({}, [])


def test_a_second_node_fetches_the_rehearsal_and_every_cache(vllm, tmp_path):
    store = ["--remote", tmp_path / "store"]
    vllm(vllm.home, "bake", *store).ok()
    done = vllm(tmp_path / "home", "bake", *store).ok()
    assert "rehearsing" not in done.err and not any(jit["compiled"] for jit in done.json["jits"].values())
    assert len(kernels(tmp_path / "home")) == len(kernels(vllm.home))
    assert vllm(tmp_path / "home", "status").ok().json["jits"]["triton"]["missing"] == 0


def test_a_pod_finds_the_bake_or_is_told_what_differs(vllm, tmp_path):
    harmless = {"FLASHINFER_DISABLE_JIT": 1, "TRITON_PORT": "tcp://10.0.0.1:8000", "VLLM_SERVICE_HOST": "10.0.0.2"}
    flags = "-tp 1 --seed 3 --jit-monitor-mode error --kv-offloading-size 4"
    found = vllm(vllm.home, "verify", flags=flags, **harmless).failed(1).json
    assert ["leave out --kv-offloading-size" in problem for problem in found["problems"]] == [True]

    vllm(vllm.home, "bake", "--remote", tmp_path / "store").ok()
    for place in ([], ["--remote", tmp_path / "store"]):
        missed = vllm(vllm.home, "verify", *place, flags="--enforce-eager").failed(1)
        assert missed.json["differences"] == ["--enforce-eager: on here, none in the bake"]
        assert "rehearsing" not in missed.err


def test_the_dockerfile_ships_every_jit(vllm, tmp_path):
    vllm(vllm.home, "bake", "--remote", tmp_path / "store").ok()
    arguments = {"MODEL": write(tmp_path, TOY), "FLAGS": f"{FLAGS} --max-m 16", **NO_FLASHINFER}
    said = build_image("Dockerfile.vllm", tmp_path, paired_python("vllm"), tmp_path / "store", **arguments)
    assert f"triton, {vllm.first['triton']['kernels']} kernels" in said


def test_a_note_of_another_vllm_does_not_replace_the_servers_own(home):
    [note] = (home / ".cache" / "vllm" / "modelinfos").glob("*.json")
    code, baked = "from dgprecompile.launch.plugins import *; register_vllm()", json.loads(note.read_text())
    other = engine_python("vllm" + "-older" * (jit() == "new"))
    for python, expected in ((other, {}), (paired_python("vllm"), baked)):
        note.write_text("{}")
        run(python, "-c", code, env={"HOME": home}).ok()
        assert json.loads(note.read_text()) == expected


def test_a_note_that_was_put_back_is_baked_as_the_one_that_vllm_wrote(tmp_path):
    note, copies = tmp_path / "note.json", []
    for indent in (2, None):
        note.write_text(json.dumps({"hash": "0", "modelinfo": {}}, indent=indent))
        copies += [(folder / note.name).read_bytes() for folder in vllm_registry._copy(note)]
    assert copies[0] == copies[1]


def test_damage_is_found_and_never_shipped(vllm, home):
    damaged, gone = kernels(home)[:2]
    damaged.write_bytes(damaged.read_bytes()[:-1])
    shutil.rmtree(gone.parent)
    for name in ("status", "verify"):
        counts = vllm(home, name).failed(1).json["jits"]["triton"]
        assert (counts["corrupt"], counts["missing"]) == (1, 1)
    vllm(home, "export", home / "again").failed(1, damaged.parent.name)


def test_prune_removes_only_what_we_wrote(vllm, home):
    touched, ours = kernels(home)[:2]
    (theirs := home / ".triton" / "cache" / "THEIRS").mkdir()
    (theirs / "kernel.cubin").write_text("the server's")
    (touched.parent / "choice.autotune.json").write_text("the server's")
    assert vllm(home, "prune", "--unused").ok().json["removed"] == 0
    [inventory] = (home / ".cache" / "vllm" / "deep_gemm" / "dgprecompile" / "jits").glob("*.json")
    inventory.unlink()
    vllm(home, "prune", "--unused").ok()
    assert set(kernels(home)) == {touched, theirs / "kernel.cubin"} and not ours.parent.exists()


def models(home):
    return sorted(file.parent for file in (home / GRAPHS).glob("baked/*/*/*/model"))


@pytest.mark.stack
def test_another_user_loads_the_graph_from_a_moved_and_read_only_cache(vllm, home, tmp_path):
    assert len(models(home)) == vllm.ranks
    home.rename(moved := tmp_path / "moved")
    own = {"TMPDIR": open_to_all(tmp_path / "tmp"), MEND_VARIABLE: 1, "VLLM_LOG_STATS_INTERVAL": 3}
    harmless = ["--seed=3", "--generation-config=vllm", "--revision=abc"]
    assert vllm.serve(moved, *harmless, before=other_user(moved), **own).last_json == HIT


@pytest.mark.stack
def test_a_graph_is_refused_for_a_model_that_reads_otherwise(vllm, home):
    for folder in models(home):
        (readings := folder / "readings.json").write_text(readings.read_text().replace('"1e-06"', '"1e-05"', 1))
        sums = {name: checksum(file) for name, file in files_in("torch_compile", folder).items()}
        (folder / "dgprecompile.json").write_bytes(seal_for(folder.name, sums, ""))
    done = vllm.serve(home, VLLM_FORCE_AOT_LOAD=1)  # so that it ends where it would compile
    assert done.status and "variance_epsilon is 1e-06 here, and was 1e-05" in done.out + done.err


@pytest.mark.stack
def test_a_server_compiles_a_damaged_graph_again_and_gets_the_code_that_was_baked(vllm, home, tmp_path):
    baked = sources_in(*models(home))
    for file in (folder / "model" for folder in models(home)):
        file.write_bytes(file.read_bytes()[:-100])
    # Given the time, the sidecar would bake it again.
    done = vllm.serve(home, DGPRECOMPILE=1, DGPRECOMPILE_MAX_M=16, DGPRECOMPILE_REHEARSAL_TIMEOUT=1)
    assert (done.last_json["loaded"], done.last_json["compiled"]) == (0, 1)
    assert "model is damaged" in done.out + done.err
    [kept] = (folder for folder in models(home) if "is_live" in (folder / graphs.NOTE).read_text())
    assert is_whole(kept / "model") and (kept / SEAL).exists()
    shutil.rmtree(kept)
    own = sources_in(home / GRAPHS / "torch_aot_compile")
    assert own.keys() == {source for source in baked if f"set_device({vllm.ranks - 1})" in source}

    # A server that generates the same files, and then one that generates another.
    (server := tmp_path / "bin" / "vllm").parent.mkdir()
    copy = f'mkdir "$VLLM_CACHE_ROOT"; cp {" ".join(map(str, own.values()))} "$VLLM_CACHE_ROOT"'
    server.write_text(f"#!/bin/sh\n{copy}; echo startup complete; exec sleep 600\n")
    server.chmod(0o755)
    env = {"PATH": f"{server.parent}:{os.environ['PATH']}", "TMPDIR": tmp_path}
    assert vllm(vllm.home, "verify", "--compare-graphs", **env).ok().json["compared_graphs"] == len(own) == 3
    (changed := next(iter(own.values()))).write_text(changed.read_text().replace("1e-06", "1e-05"))
    [problem] = vllm(vllm.home, "verify", "--compare-graphs", **env).failed(1).json["problems"]
    assert changed.name in problem

    if jit() == "old":  # its own cache holds whole paths, and would kill it after a move
        moved = (home / ".cache" / "vllm").rename(tmp_path / "moved")
        assert vllm.serve(home, VLLM_CACHE_ROOT=moved).last_json["loaded"] == 1
