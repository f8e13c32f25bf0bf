"""Helpers for running the product as a user does: in a process of its own."""

import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from dgprecompile.cache.archive import unpack
from dgprecompile.engines import find_library
from dgprecompile.host.gpu import present_gpu
from dgprecompile.host.toolchain import find_toolchain

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
RELEASED = ROOT / "tests" / "data" / "d05c87b"

# Few and small kernels, of all three kinds. Most tests that need a cache copy one baked from these.
SHAPES = ["normal:256x512", "contiguous:256x512x2", "masked:256x512x2"]
MAX_M = 128
SMALL = [*(f"--shape={shape}" for shape in SHAPES), f"--max-m={MAX_M}", "--gpu=h200"]
TINY = ["--shape=normal:256x512", "--max-m=16", "--gpu=h200"]  # one product and one layout kernel

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the reference data in ../shared")


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def last_json(self):
        assert self.status == 0, self.err[-4000:]
        return json.loads(self.out.strip().splitlines()[-1])

    def ok(self):
        assert self.status == 0, self.out + self.err[-4000:]
        return self

    def failed(self, status, *phrases):
        assert self.status == status, self.out + self.err
        assert "Traceback" not in self.err
        for phrase in phrases:
            assert phrase in self.err + self.out
        return self


def environment(changes=None):
    """None removes a variable."""
    merged = {**os.environ, **(changes or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(*command, env=None, cwd=ROOT, timeout=600, **options):
    done = subprocess.run(
        list(map(str, command)),
        env=environment(env),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    return Done(done.returncode, done.stdout, done.stderr)


def cli(*arguments, python=sys.executable, **options):
    return run(python, "-m", "dgprecompile", *arguments, **options)


def program(name, *arguments, python=sys.executable, **options):
    """Run one of tests/programs, and return the JSON that it prints last."""
    return run(python, "-m", f"tests.programs.{name}", *arguments, **options).last_json


def on(device, *command):
    """`run`'s command. Only the program goes on the dry device, not dgprecompile."""
    return ["--", "env", *(f"{name}={value}" for name, value in device.items()), *command]


def in_a_mount(folder, options, script, env=()):
    """Runs a shell script with a file system of its own at `folder`, which it knows as $CACHE."""
    folder.mkdir(exist_ok=True)
    if not shutil.which("unshare") or run("unshare", "-rm", "mount", "-t", "tmpfs", "none", folder).status != 0:
        pytest.skip("needs a mount namespace")
    env = {"CACHE": folder, "PYTHON": sys.executable, **dict(env)}
    return run("unshare", "-rm", "sh", "-c", f'mount {options} "$CACHE" && {script}', env=env)


def stock_sweep(cache, shapes, max_m, env):
    command = [sys.executable, "-m", "scripts.stock_sweep", "full", max_m, *shapes]
    return run(*command, env={**env, "DG_JIT_CACHE_DIR": cache})


def engine_python(name):
    python = Path(os.environ.get("DGPRECOMPILE_ENVS", "/nonexistent"), name, "bin", "python")
    if not python.exists():
        pytest.skip(f"needs the {name} environment that scripts/test.sh makes")
    return python


def paired_python(engine):
    """That of the engine's release which goes with the stack under test."""
    return engine_python(engine + "-older" * (jit() == "old"))


def python_for(engine):
    """The one with that engine's DeepGEMM."""
    return engine_python("vllm") if engine == "vllm" else sys.executable


def jit():
    return find_library("sglang").jit.name


def real_nvcc():
    """Also in a process that has been given a fake one."""
    return str(Path(find_toolchain().home, "bin", "nvcc"))


def fake_nvcc(folder, compile_with='exec "$real" "$@"', version='"$real" --version'):
    """The variables for an nvcc that logs each compile to `folder`/nvcc.log, and then does as told.

    Asked for a batch's steps, it names a ptxas that logs there too.
    """
    log = f'echo "$@" >>{folder}/nvcc.log'
    scripts = {
        "ptxas": [log, 'exec ptxas "$@"'],
        "nvcc": [
            f"real={real_nvcc()}",
            f'if [ "$1" = --version ]; then {version}; exit; fi',
            '[ "$1" = --dryrun ] && exec "$real" "$@"',
            log,
            f'case $* in *--dryrun) ({compile_with}) 2>&1 | sed "s|^#. ptxas|#$ {folder}/ptxas|"; exit ;; esac',
            compile_with,
        ],
    }
    for name, lines in scripts.items():
        (folder / name).write_text("\n".join(["#!/bin/sh", *lines, ""]))
        (folder / name).chmod(0o755)
    return {"DG_JIT_NVCC_COMPILER": folder / "nvcc"}


def forbidden_nvcc(folder):
    return fake_nvcc(folder, "echo the compiler is forbidden; exit 1")


def compiles(folder):
    """The runs of a fake nvcc, or of its ptxas, that made a cubin."""
    log = folder / "nvcc.log"
    return [line for line in log.read_text().splitlines() if "--dryrun" not in line] if log.exists() else []


def entries(cache):
    return sorted((cache / "cache").glob("*"))


def snapshot(folder):
    """Changes if any file is added, removed, replaced or rewritten."""
    return {path: (path.stat().st_ino, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def held_by(contents):
    """What an archive's contents are, wherever they lie."""
    return {(found.jit, found.key): health for found, health in contents.artifacts.items()}, contents.records


def archived(file):
    """The same of an archive, given as a path or as bytes."""
    with tempfile.TemporaryDirectory() as folder:
        return held_by(unpack(io.BytesIO(file) if isinstance(file, bytes) else file, Path(folder)))


def has_hopper():
    gpu = present_gpu()
    return gpu is not None and gpu.spec == "sm90:132"
