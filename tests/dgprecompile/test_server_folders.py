"""A server reads the folder that was baked into, whatever its name, and can compile there."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.dgprecompile.configs import TOY, write
from tests.support import SMALL, cli, entries, program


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
