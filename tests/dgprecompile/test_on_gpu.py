"""Caches that are baked with the GPU hidden and then used on it, and compiles that the monitor sees there."""

import os
import shutil

import pytest

from dgprecompile.jits.protocol import SEAL
from scripts import workload
from tests.support import SHAPES, SMALL, cli, engine_python, entries, forbidden_nvcc, jit, program, stock_sweep

pytestmark = pytest.mark.gpu

HIDDEN = {"CUDA_VISIBLE_DEVICES": ""}


def test_the_reference_workload_runs_from_a_baked_cache_and_is_right(tmp_path):
    options = [*workload.OPTIONS, "--cache-dir", tmp_path / "jit", "--json"]
    baked = cli(*options, env=HIDDEN).ok()
    assert "found no GPU" in baked.err
    stock_sweep(tmp_path / "jit", workload.SHAPES, workload.MAX_M, forbidden_nvcc(tmp_path)).ok()
    report = cli("verify", "--on-gpu", *options).ok().json
    assert (report["checked_on_gpu"], report["wrong"]) == (baked.json["kernels"], 0)


def test_every_other_kind_that_hopper_has(tmp_path):
    shapes = [
        *("bf16_normal:256x7168", "bf16_contiguous:512x1024x4", "bf16_masked:512x1024x4", "mla_bmm:512x128x16"),
        *("einsum:1024x4096x2", "prenorm:24x16384", "logits:64x128", "logits:32x128"),
        *("paged_logits:64x128", "paged_logits:32x128x2", "paged_metadata:64x128", "normal:8192x1536"),
        *(["block32:512x1024"] if jit() == "new" else []),
    ]
    options = [*(f"--shape={shape}" for shape in shapes), "--max-m=256", "--num-sms=72", "--cache-dir", tmp_path]
    kernels = cli(*options, "--json", env=HIDDEN).ok().json["kernels"]
    report = cli("verify", "--on-gpu", *options, "--json").ok().json
    assert (report["checked_on_gpu"], report["wrong"]) == (kernels, 0)


def test_vllms_psum_layout(tmp_path):
    options = ["--engine=vllm", "--shape=contiguous:512x1024x4", "--max-m=1024", "--cache-dir", tmp_path, "--json"]
    options.append("--allow-partial")  # with this stack's DeepGEMM, whichever that is
    kernels = cli(*options, env=HIDDEN).ok().json["kernels"]
    assert cli("verify", "--on-gpu", *options).ok().json["checked_on_gpu"] == kernels


def test_a_kernel_that_computes_the_wrong_thing_is_caught(tmp_path):
    """Another K's transpose is a whole cubin, and runs; only its result gives it away."""
    options = ["--shape=normal:256x1024", "--max-m=64", "--cache-dir", tmp_path, "--json"]
    cli(*options, "--shape=normal:256x512").ok()
    transposes = [entry for entry in entries(tmp_path) if "transpose" in entry.name]
    narrow, wide = sorted(transposes, key=lambda entry: "64, 8" in (entry / "kernel.cu").read_text())
    shutil.copy(narrow / "kernel.cubin", wide / "kernel.cubin")
    (wide / SEAL).unlink()
    assert cli("verify", "--on-gpu", *options).failed(1).json["wrong"] > 0


def test_discovery_falls_back_to_the_gpu_when_the_dry_device_fails(baked, tmp_path):
    gcc = tmp_path / "gcc"
    gcc.write_text(f'#!/bin/sh\ncase "$*" in *dry_device.c*) exit 1;; esac\nexec {shutil.which("gcc")} "$@"\n')
    gcc.chmod(0o755)
    done = cli(*SMALL, "--cache-dir", tmp_path / "jit", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}).ok()
    assert "Discovering on the real" in done.err
    cubins = [
        {e.name: (e / "kernel.cubin").read_bytes() for e in entries(cache)} for cache in (tmp_path / "jit", baked)
    ]
    assert cubins[0] == cubins[1] and len(cubins[0]) > len(SHAPES)


@pytest.mark.parametrize("name", ["tilelang", "cute_dsl"])
def test_a_compile_is_reported_once_and_its_kernel_works(name, tmp_path):
    done = program("watched_kernel", name, tmp_path / "journal", python=engine_python("sglang"), env={"HOME": tmp_path})
    said = [(message["kind"], message["jit"]) for message in done["said"] if message["kind"] != "built"]
    assert (done["stored"], said) == (1, [("compiling", name), ("compiled", name)])
