import fcntl
import json
import os
import pty
import shutil
import struct
import subprocess
import sys
import termios

import pytest

import dgprecompile
from dgprecompile.jits.protocol import SEAL
from tests.dgprecompile.configs import TOY, write
from tests.support import (
    MAX_M,
    SHAPES,
    SMALL,
    TINY,
    cli,
    compiles,
    entries,
    environment,
    fake_nvcc,
    forbidden_nvcc,
    jit,
    run,
    snapshot,
    stock_sweep,
)


@pytest.mark.stack
def test_a_plain_sweep_over_a_baked_cache_compiles_nothing(cache, dry, tmp_path):
    stock_sweep(cache, SHAPES, MAX_M, {**dry(), **forbidden_nvcc(tmp_path)}).ok()
    # The same check does notice a miss.
    shutil.rmtree(entries(cache)[-1])
    stock_sweep(cache, SHAPES, MAX_M, {**dry(), **fake_nvcc(tmp_path)}).ok()
    assert len(compiles(tmp_path)) == 1


@pytest.mark.stack
def test_entries_have_deep_gemms_own_layout(baked):
    files = {"kernel.cu", "kernel.cubin", SEAL} | ({"meta.json", ".committed"} if jit() == "new" else set())
    assert {frozenset(os.listdir(entry)) for entry in entries(baked)} == {frozenset(files)}
    for _, data in snapshot(baked).values():
        assert b"record-nvcc" not in data and b"placeholder" not in data and b"discovery-" not in data
    assert os.listdir(baked / "dgprecompile" / "staging") == []


def test_a_complete_cache_is_confirmed_without_torch_or_a_write(cache):
    before = snapshot(cache)
    done = run(sys.executable, "-X", "importtime", "-m", "dgprecompile", *SMALL, "--cache-dir", cache, "--json").ok()
    assert (done.json["compiled"], done.json["cached"], done.json["kernels"]) == (0, *[len(entries(cache))] * 2)
    assert " torch" not in done.err and snapshot(cache) == before


def test_discovery_is_reused_for_part_of_an_earlier_plan(cache):
    result = cli(*TINY, "--cache-dir", cache, "--json", "--memory-budget=1KiB", env={"NVCC_CCBIN": "none"}).ok().json
    assert (result["kernels"], result["cached"], result["loadable"]) == (2, 2, 0)


@pytest.mark.stack
def test_damaged_entries_are_set_aside_and_rebuilt_and_only_those(cache):
    cut, altered, empty, *whole = entries(cache)
    good = {entry: (entry / "kernel.cubin").read_bytes() for entry in (cut, altered, empty)}
    untouched = [snapshot(entry) for entry in whole]
    (cut / "kernel.cubin").write_bytes(good[cut][:-100])
    (altered / "kernel.cubin").write_bytes(
        good[altered][:9000] + bytes([good[altered][9000] ^ 1]) + good[altered][9001:]
    )
    shutil.rmtree(empty)
    empty.mkdir()

    report = cli("verify", *SMALL, "--cache-dir", cache, "--json").failed(1).json
    assert (report["corrupt"], report["missing"]) == (3, 0)
    report = cli(*SMALL, "--cache-dir", cache, "--json").ok().json
    assert (report["compiled"], report["repaired"]) == (3, 3)
    assert {entry: (entry / "kernel.cubin").read_bytes() for entry in good} == good
    assert [snapshot(entry) for entry in whole] == untouched != []
    assert len(os.listdir(cache / "dgprecompile" / "quarantine")) == 3


def test_a_manifest_is_no_proof_and_a_damaged_one_is_not_trusted(cache):
    shutil.rmtree(gone := entries(cache)[-1])
    assert cli(*SMALL, "--cache-dir", cache, "--json").ok().json["compiled"] == 1
    [manifest] = (cache / "dgprecompile" / "manifests").iterdir()
    whole = manifest.read_bytes()
    data = json.loads(whole)
    for shape in data["shapes"]:
        del shape["kernels"][gone.name]
    manifest.write_text(json.dumps(data))
    assert cli(*SMALL, "--cache-dir", cache, "--json").ok().json["kernels"] == len(entries(cache))
    assert manifest.read_bytes() == whole


@pytest.mark.stack
def test_deep_gemms_own_entries_are_adopted_after_a_check(dry, tmp_path):
    stock_sweep(tmp_path, SHAPES[:1], 16, dry()).ok()
    product, layout = entries(tmp_path)
    own = (product / "kernel.cubin").read_bytes()
    os.truncate(layout / "kernel.cubin", 2000)
    report = cli(*TINY, "--cache-dir", tmp_path, "--json").ok().json
    assert (report["adopted"], report["repaired"], report["compiled"]) == (1, 1, 2)
    assert (product / SEAL).exists() and (product / "kernel.cubin").read_bytes() == own


def test_no_batch_runs_deep_gemms_own_command(dry, tmp_path):
    env = fake_nvcc(tmp_path)
    stock_sweep(tmp_path / "theirs", SHAPES[:1], 16, {**dry(), **env}).ok()
    cli(*TINY, "--no-batch", "--cache-dir", tmp_path / "ours", env=env).ok()
    commands = [[os.path.basename(word) for word in line.split()] for line in compiles(tmp_path)]
    assert commands == [commands[0]] * 4


def test_the_python_api_and_a_second_gpu_in_one_cache(cache):
    stages, before = set(), len(entries(cache))
    plans = [dgprecompile.plan(shapes=SHAPES[:1], max_m=16, gpu=gpu) for gpu in ("h200", "h100", "h20")]
    result = dgprecompile.bake(plans, cache, jobs=2, progress=lambda stage, done, total: stages.add(stage))
    assert (result.kernels, result.compiled, stages) == (3, 1, {"discover", "compile"})
    assert len(entries(cache)) == before + 1
    assert dgprecompile.verify(plans[2], cache).ok


def test_a_second_root_is_read_but_not_written(baked, tmp_path):
    if jit() == "old":
        pytest.skip("only the new JIT has several roots")
    report = cli(*SMALL, "--cache-dir", f"{tmp_path}:{baked}", "--json").ok().json
    assert (report["compiled"], report["cache_dir"], entries(tmp_path)) == (0, str(tmp_path), [])


@pytest.mark.stack
def test_odd_paths_and_a_strict_umask(tmp_path):
    odd = tmp_path / "a b'\"$(touch ran)"
    odd.mkdir()
    options = ["--model", write(odd, TOY), "--max-m=8", "--gpu=h200", "--cache-dir", odd / "deep" / "jit"]
    env = {"TMPDIR": odd, "DGPRECOMPILE": 1}  # only the plugin makes such a path safe for a server
    cli(*options, env=env, cwd=tmp_path, preexec_fn=lambda: os.umask(0o077)).ok()
    assert not list(tmp_path.rglob("ran"))
    assert (odd / "deep").stat().st_mode & 0o777 == 0o711, "another user can reach the cache, and no more"
    for path in (odd / "deep").rglob("*"):
        wanted = 0o005 if path.is_dir() else 0o004
        assert path.stat().st_mode & wanted == wanted, path
    assert cli("verify", *options, "--json").failed(1, "hands its path to a shell").json["missing"] == 0


def test_progress_is_bars_on_a_terminal_and_lines_in_a_log(cache):
    shutil.rmtree(entries(cache)[-1])
    command = [sys.executable, "-m", "dgprecompile", *SMALL, "--cache-dir", cache]
    logged = run(*command).ok()
    assert "dgprecompile: compile: 1/1 kernels\n" in logged.err and "%|" not in logged.err
    assert logged.out.startswith(f"3 shapes, {len(entries(cache))} kernels: 1 compiled")

    shutil.rmtree(entries(cache)[-1])
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    subprocess.run(command, stderr=theirs, stdout=subprocess.DEVNULL, env=environment(), check=True)
    assert "%|" in os.read(ours, 1 << 16).decode(errors="replace")
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    ("script", "status", "phrase"),
    [
        ("echo error: it broke; exit 1", 1, "error: it broke"),
        ("echo garbage >kernel.cubin", 1, "is not an ELF file"),
        ("echo 'fatal error: nv/target: No such file or directory'; exit 1", 3, "toolkit is incomplete"),
    ],
)
def test_a_failing_compile_leaves_only_a_record_of_the_failure(script, status, phrase, cache, tmp_path):
    before = snapshot(cache)
    done = cli("--shape=normal:256x1024", "--max-m=16", "--cache-dir", cache, "--json", env=fake_nvcc(tmp_path, script))
    assert done.failed(status, phrase).err.count("dgprecompile: error") == 1
    after = snapshot(cache)
    [record] = after.keys() - before.keys()
    assert json.loads(after.pop(record)[1])["state"] == "failed"
    assert (done.json["exit_status"], after) == (status, before)


def test_missing_or_unfit_tools(tmp_path):
    def bake(*options, **env):
        return cli(*TINY, "--cache-dir", tmp_path / "jit", *options, env=env)

    bake(CUDA_HOME=tmp_path).failed(3, "found no nvcc", "CUDA_HOME")
    bake(NVCC_CCBIN="no-such-gcc").failed(3, "no host compiler")
    old = fake_nvcc(tmp_path, version="echo release 12.8, V12.8.93")
    cli(*TINY[:2], "--gpu=b200", "--cache-dir", tmp_path / "jit", env=old).failed(3, "too old for b200")
    cli(*TINY, "--cache-dir", tmp_path / "nvcc" / "jit").failed(3, "cannot write")

    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").touch()
    bake(PYTHONPATH=tmp_path).failed(3, "torch is not installed")
    (tmp_path / "torch" / "version.py").write_text("__version__ = '2.9.1+cu128'\n")
    bake(PYTHONPATH=tmp_path).failed(3, "found torch 2.9.1+cu128", "is built for torch")
    assert entries(tmp_path / "jit") == []


def test_a_fleet_in_shards_imports_into_one_cache(tmp_path):
    write(tmp_path, TOY)
    fleet = tmp_path / "fleet.toml"
    fleet.write_text(
        'max_m = 32\ngpu = "h200"\n[[deployment]]\nmodel = "model"\n'
        '[[deployment]]\nshapes = ["normal:512x512", "masked:256x512x2"]\n'
    )
    reports, env = [], fake_nvcc(tmp_path)
    for shard in ("1", "2"):
        where = ["--cache-dir", tmp_path / shard]
        reports.append(cli("--deployments", fleet, f"--shard={shard}/2", *where, "--json", env=env).ok().json)
        cli("export", tmp_path / f"{shard}.tar.gz", *where).ok()
    cli("import", tmp_path / "1.tar.gz", tmp_path / "2.tar.gz", "--cache-dir", tmp_path / "all").ok()
    kernels = cli("verify", "--deployments", fleet, "--cache-dir", tmp_path / "all", "--json").ok().json["kernels"]
    assert sum(report["compiled"] for report in reports) == len(compiles(tmp_path)) == kernels
    assert all(report["compiled"] for report in reports)
