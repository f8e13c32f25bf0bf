"""Machine code is reused across DeepGEMM's keys, and only when nothing that decides it has changed."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from dgprecompile.compiler.identity import Identity
from dgprecompile.core import elf
from dgprecompile.core.kernels import Kernel
from dgprecompile.engines import find_library
from dgprecompile.host.toolchain import Toolchain
from tests.support import SMALL, TINY, cli, compiles, entries, fake_nvcc, forbidden_nvcc, jit, snapshot

GEMM = "impls/sm90_fp8_gemm_1d2d.cuh"
ANOTHER_DATE = '"$real" --version | sed "s/^Built on .*/Built on Wed_Aug_20_01:57:39_PM_PDT_2025/"'


def upgraded(folder, header=None, change=None):
    """The real DeepGEMM at another path, with one of its headers edited."""
    source, copy = Path(find_library("sglang").folder), folder / "site" / "deep_gemm"
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"))
    if header:
        path = copy / "include" / "deep_gemm" / header
        before = path.read_text()
        assert change(before) != before
        path.write_text(change(before))
    return {"PYTHONPATH": copy.parent}


def bake(cache, *options, **env):
    found = cli(*TINY, "--cache-dir", cache, "--json", *options, env=env).ok().json
    return found["compiled"], found["reused"]


def code(cache, older=()):
    """Of the GEMM, under its new key."""
    [entry] = [entry for entry in entries(cache) if "gemm" in entry.name and entry.name not in older]
    return elf.machine_code((entry / "kernel.cubin").read_bytes())


def names(cache):
    return {entry.name for entry in entries(cache)}


@pytest.mark.stack
def test_a_move_an_unused_header_and_another_date_run_no_compiler(cache, tmp_path):
    env = upgraded(tmp_path, "impls/sm100_bf16_gemm.cuh", lambda text: text + "\nstruct Unused;\n")
    env |= fake_nvcc(tmp_path, "exit 1", ANOTHER_DATE)
    before = names(cache)
    assert bake(cache, **env) == (0, 2) and not (tmp_path / "nvcc.log").exists()
    assert len(names(cache) - before) == 2
    cli("verify", *TINY, "--cache-dir", cache, env=env).ok()


@pytest.mark.stack
def test_the_same_ptx_skips_ptxas_and_is_a_fresh_compiles_code(cache, tmp_path):
    env, before = upgraded(tmp_path, GEMM, lambda text: text + "\nstruct Unused;\n") | fake_nvcc(tmp_path), names(cache)
    assert bake(cache, **env)[0] == 0 and compiles(tmp_path) == []
    assert bake(tmp_path / "fresh", "--no-batch", **env) == (2, 0)
    assert code(cache, before) == code(tmp_path / "fresh")


def test_a_change_to_a_used_header_is_compiled(cache, tmp_path):
    env = upgraded(tmp_path, GEMM, lambda text: text.replace("__syncwarp();", "__syncwarp(); __nanosleep(7);"))
    before, old = names(cache), [elf.machine_code((entry / "kernel.cubin").read_bytes()) for entry in entries(cache)]
    assert bake(cache, **env)[0] == 1 and code(cache, before) not in old


def test_the_store_serves_a_host_whose_nvcc_has_another_date(tmp_path):
    assert bake(tmp_path / "x86", "--remote", tmp_path / "store") == (2, 0)
    env = fake_nvcc(tmp_path, "exit 1", ANOTHER_DATE)
    assert bake(tmp_path / "arm", "--remote", tmp_path / "store", **env) == (0, 2)
    assert names(tmp_path / "arm").isdisjoint(names(tmp_path / "x86")) or jit() == "old"
    assert code(tmp_path / "arm") == code(tmp_path / "x86")


def test_a_damaged_entry_or_pointer_is_never_reused(cache, tmp_path):
    for entry in entries(cache):
        (entry / "kernel.cubin").write_bytes((entry / "kernel.cubin").read_bytes()[:-1] + b"!")
    next((cache / "dgprecompile" / "index").iterdir()).write_text("{")
    assert bake(cache, **fake_nvcc(tmp_path, version=ANOTHER_DATE)) == (2, 0)


VERSION = "nvcc\nBuilt on Monday\nCuda compilation tools, release 13.0, V13.0.88\nBuild cuda_13.0.r13.0/compiler.1_0\n"
HEADERS = {
    "ours/lib/top.cuh": '#include "near.cuh"\n#if 0\n # include <lib/maybe.cuh>\n#endif\n#include CUDA_STD_HEADER(x)',
    "ours/lib/near.cuh": "#if __has_include(<optional.h>)\n#endif\n#include <cstdint>",
    "ours/lib/maybe.cuh": "",
    "ours/lib/unused.cuh": "",
    "cuda/include/driver_types.h": "",
    "cuda/include/cuda_runtime.h": "",
    "cuda/include/cccl/cuda/std/x": "",
}
PTX = ".version 9.0\n.entry k()\n{\n// a note\n$L__BB3_1: bra $L__BB3_2; // another\n$L__BB3_2: ret;\n}\n"


def keys(folder, files=(), version=VERSION, flags=("-O3",), body=b"int a;", variables=(), ptx=PTX):
    for name, text in {**HEADERS, **dict(files)}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    identity = Identity(Toolchain(f"{folder}/cuda", f"{folder}/cuda/bin/nvcc", version, (13, 0)), dict(variables))
    source = b"// %s\n#include <lib/top.cuh>\n%s" % (bytes(folder), body)
    kernel = Kernel("k.0", source, ("kernel.cu", f"-I{folder}/ours", *flags), None)
    return identity.of_source(kernel), identity.of_ptx(replace(kernel, entry="k.1"), ptx)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("change", "same"),
    [
        ({}, [True, True]),
        ({"files": {"ours/lib/unused.cuh": "1"}}, [True, True]),
        ({"version": VERSION.replace("Monday", "Friday")}, [True, True]),
        ({"ptx": PTX.replace("BB3", "BB0").replace("a note", "")}, [True, True]),
        ({"ptx": PTX.replace("bra $L__BB3_2", "bra $L__BB3_1")}, [True, False]),
        ({"body": b"int b;"}, [False, True]),
        *(
            ({"files": {name: HEADERS[name] + "\n1"}}, [False, True])
            for name in HEADERS
            if "unused" not in name and "driver" not in name
        ),
        ({"files": {"ours/optional.h": ""}}, [False, True]),
        ({"files": {"ours/cstdint": ""}}, [False, True]),
        ({"flags": ("-O2",)}, [False, False]),
        ({"variables": {"NVCC_APPEND_FLAGS": "-use_fast_math"}}, [False, False]),
        ({"version": VERSION.replace("13.0", "13.1")}, [False, False]),
        ({"version": VERSION.replace("compiler.1", "compiler.2")}, [False, False]),
    ],
)
def test_what_is_in_the_keys(change, same, tmp_path):
    first, second = keys(tmp_path / "first"), keys(tmp_path / "second", **change)
    assert all([*first, *second]) and [a == b for a, b in zip(first, second, strict=True)] == same


@pytest.mark.quick
@pytest.mark.parametrize("change", [{"flags": ("-lineinfo",)}, {"files": {"ours/lib/near.cuh": "#include ANY"}}])
def test_a_source_that_cannot_be_pinned_down_has_no_key(change, tmp_path):
    assert keys(tmp_path, **change)[0] is None


def test_prune_stale_keeps_only_what_this_stack_can_hit(cache, tmp_path):
    env, old = fake_nvcc(tmp_path, "exit 1", ANOTHER_DATE) | upgraded(tmp_path), names(cache)
    bake(cache, **env)
    before = snapshot(cache)
    said = cli("prune", "--stale", "--dry-run", "--cache-dir", cache, env=env).ok().out.splitlines()
    assert sum("cannot be hit" in line for line in said if "/manifests/" in line) == 1
    assert snapshot(cache) == before
    cli("prune", "--stale", "--cache-dir", cache, env=env).ok()
    assert len(names(cache)) == 2 and names(cache).isdisjoint(old) and bake(cache, **env) == (0, 0)
    pointers = [json.loads(path.read_text()) for path in (cache / "dgprecompile" / "index").iterdir()]
    assert {pointer["entry"] for pointer in pointers} == names(cache)
    cli("prune", "--stale", "--cache-dir", cache, env={"CUDA_HOME": tmp_path / "none"}).failed(3, "found no nvcc")


def test_prune_max_size_removes_the_least_recently_baked(cache, tmp_path):
    env, where = forbidden_nvcc(tmp_path), ["--cache-dir", cache, "--json"]
    bake(cache, **env)
    size, everything = cli("status", *where).ok().json["bytes"], names(cache)
    assert cli("prune", f"--max-size={size}", *where).ok().json["removed"] == 0
    for manifest in (cache / "dgprecompile" / "manifests").iterdir():
        os.utime(manifest, (1, 1))
    cli(*SMALL, *where, env=env).ok()  # with nothing to do, this still makes it the most recent
    copy = shutil.copytree(cache, tmp_path / "other")
    items = cli("prune", f"--max-size={size - 1}", *where).ok().json["items"]
    assert sum("least recently" in item["reason"] for item in items if "/manifests/" in item["path"]) == 2
    assert names(cache) == set()
    bake(copy, **env)
    cli("prune", f"--max-size={size - 1}", "--cache-dir", copy).ok()
    assert len(names(copy)) == 2 < len(everything) and bake(copy, **env) == (0, 0)
