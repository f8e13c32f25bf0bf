"""A server reads the folder that was baked into, whatever its name, and can compile there."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from dgprecompile.engines import ENGINES
from dgprecompile.host.toolchain import find_toolchain
from tests.dgprecompile.configs import TOY, write
from tests.support import MAX_M, ROOT, SHAPES, SMALL, cli, entries, in_a_mount, on, paired_python, program, snapshot

SMALL_PLAN = {"shapes": SHAPES, "max_m": MAX_M}


@pytest.fixture
def vllm(tmp_path):
    """Stands in for the server, and prints the cache that it is given."""
    script = tmp_path / "vllm"
    script.write_text('#!/bin/sh\necho "${DG_JIT_CACHE_DIR:-$HOME/.cache/vllm/deep_gemm}"\n')
    script.chmod(0o755)
    return script


@pytest.mark.parametrize(
    ("given", "options", "command", "folder"),
    [
        ("~/jit", [], "SERVER", "jit"),
        (None, [], "DG_JIT_CACHE_DIR=~/jit SERVER", "jit"),
        (None, [], "env DG_JIT_CACHE_DIR=~/a;b SERVER", "a;b"),
        (None, ["--cache-dir=~/a $(b)"], "SERVER", "a $(b)"),
        (None, ["--cache-dir=~/ours"], "DG_JIT_CACHE_DIR=~/theirs SERVER", "ours"),
        (None, ["--cache-dir=~/ours"], "env DG_JIT_CACHE_DIR=/theirs SERVER", "ours"),
        (None, ["--cache-dir=~/ours"], "env -u DG_JIT_CACHE_DIR SERVER", ".cache/vllm/deep_gemm"),
        (None, ["--cache-dir=~/ours"], "sh: export DG_JIT_CACHE_DIR=~/theirs; SERVER", "theirs"),
        (None, ["--cache-dir=~/ours"], "sh: DG_JIT_CACHE_DIR=${DG_JIT_CACHE_DIR:-/theirs} SERVER", "ours"),
        ("~/jit", [], "sh: DG_JIT_CACHE_DIR=$HOME/below SERVER", "below"),
    ],
)
@pytest.mark.quick
def test_the_server_reads_what_run_bakes_into(given, options, command, folder, vllm, tmp_path):
    command = command.replace("SERVER", f"{vllm} serve s3://bucket/model")
    words = ["sh", "-c", command[4:]] if command.startswith("sh: ") else command.split()
    env = {"HOME": tmp_path, "TMPDIR": tmp_path, "DG_JIT_CACHE_DIR": given}
    *report, read = cli("run", "--json", *options, "--", *words, env=env).ok().out.splitlines()
    assert Path(json.loads("".join(report))["cache_dir"]) == Path(read).resolve() == tmp_path / folder
    assert not set(read) & set(" ;$~")


@pytest.mark.quick
def test_links_are_not_put_in_a_folder_that_others_can_change(vllm, tmp_path):
    (open_to_all := tmp_path / f"dgprecompile-user-{os.geteuid()}").mkdir()
    open_to_all.chmod(0o777)
    link = Path(cli("run", "--cache-dir", tmp_path / "a b", "--", vllm, env={"TMPDIR": tmp_path}).ok().out.strip())
    assert link.resolve() == tmp_path / "a b" and not list(open_to_all.iterdir())
    link.unlink()


@pytest.mark.stack
def test_deep_gemm_compiles_into_a_path_that_a_shell_would_split(dry, cache, tmp_path):
    odd = shutil.move(cache, tmp_path / "my $(cache); x")
    before = entries(odd)
    [outcome] = program(
        "ranks", "hook:misses_after_launch", "none", 1, 1, 200, tmp_path, odd, env=dry() | {"TMPDIR": tmp_path}
    )
    assert outcome == {"result": {"cache_dir": str(odd), "compiled": 0}}
    assert len(entries(odd)) == len(before) + 1


def test_each_server_of_a_script_is_baked_into_its_own_folder(baked, tmp_path):
    ours, theirs = (shutil.copytree(baked, tmp_path / name) for name in ("ours", "theirs"))
    shutil.rmtree(lost := next(entry for entry in entries(theirs) if "transpose" in entry.name))
    model = write(tmp_path, {name: value for name, value in TOY.items() if name != "quantization_config"})
    (sglang := tmp_path / "sglang").write_text('#!/bin/sh\necho "$SGLANG_DG_CACHE_DIR"\n')
    sglang.chmod(0o755)
    serve = f"{sglang} serve --model-path {model}"
    done = cli("run", *SMALL, "--cache-dir", ours, "--", "sh", "-c", f"{serve}; SGLANG_DG_CACHE_DIR={theirs} {serve}")
    assert done.ok().out.split() == [str(ours), str(theirs)] and lost.is_dir()


@pytest.fixture
def with_nvcc_from_pypi(tmp_path):
    """Runs a shell script where the only toolkit is in PyPI's place, which is `tmp_path`/nvidia/cu13."""
    if Path(sys.executable).resolve().is_relative_to("/usr/local"):
        pytest.skip("needs a Python outside /usr/local, which it hides")
    (toolkit := tmp_path / "nvidia" / "cu13").mkdir(parents=True)
    path = [folder for folder in os.get_exec_path() if not Path(folder, "nvcc").exists()]
    own = {"PATH": os.pathsep.join(path), "PYTHONPATH": f"{ROOT}:{tmp_path}", "CUDA_HOME": None, "CUDA_PATH": None}
    real = "/usr/local/cuda" if os.path.isdir("/usr/local/cuda") else find_toolchain().home
    hide = "mount -t tmpfs none /usr/local"
    return lambda script, env: in_a_mount(toolkit, f"--bind {real}", f"{hide} && {script}", own | env)


def test_run_names_an_nvcc_from_pypi(with_nvcc_from_pypi, tmp_path):
    done = with_nvcc_from_pypi('"$PYTHON" -m dgprecompile run -- printenv CUDA_HOME', {})
    assert done.ok().out == f"{tmp_path}/nvidia/cu13\n"


@pytest.mark.stack
@pytest.mark.parametrize("engine", ENGINES)
def test_each_engines_own_loader_finds_the_plugin_in_time(engine, with_nvcc_from_pypi, dry, tmp_path):
    device = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in dry().items() if name != "CUDA_HOME")
    env = {"DGPRECOMPILE": 1, ENGINES[engine].cache_variable: "~/jit", "HOME": tmp_path, "VLLM_NO_USAGE_STATS": 1}
    seen = with_nvcc_from_pypi(
        f"{device} {paired_python(engine)} -m tests.programs.entry_point {engine}", env
    ).last_json
    assert seen == {"patched": True, "CUDA_HOME": [f"{tmp_path}/nvidia/cu13"] * 2, "cache": f"{tmp_path}/jit"}


@pytest.mark.quick
def test_a_scripts_own_folder_is_mended_even_with_the_plugin_off(tmp_path):
    server = tmp_path / "sglang"
    code = "from dgprecompile.launch.plugins import *; register_sglang(); print(os.environ['SGLANG_DG_CACHE_DIR'])"
    server.write_text(f"#!{sys.executable}\n{code}")
    server.chmod(0o755)
    script = f"SGLANG_DG_CACHE_DIR='~/jit' {server} serve --model-path s3://bucket/model"
    done = cli("run", "--", "sh", "-c", script, env={"DGPRECOMPILE": 0, "HOME": tmp_path, "PYTHONPATH": ROOT})
    assert done.ok().out == f"{tmp_path}/jit\n"


@pytest.mark.stack
def test_run_completes_a_read_only_cache_in_a_folder_of_its_own(cache, dry, tmp_path):
    shutil.rmtree(next(entry for entry in entries(cache) if "transpose" in entry.name))
    before, server = snapshot(cache), [sys.executable, "-m", "tests.programs.load", "", json.dumps(SMALL_PLAN)]
    words = [sys.executable, "-m", "dgprecompile", "run", *SMALL, "--cache-dir", tmp_path / "mounted"]
    script = shlex.join(map(str, [*words, *on(dry(), *server)]))
    done = in_a_mount(tmp_path / "mounted", f"-o bind,ro {cache}", script, {"TMPDIR": tmp_path})
    assert "1 compiled" in done.err and "is read-only" in done.err
    assert (done.last_json["loaded"], done.last_json["compiled_while_loading"]) == (len(entries(cache)) + 1, [])
    assert snapshot(cache) == before
