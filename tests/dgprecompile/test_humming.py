"""Humming's kernels are baked with no GPU, and a server takes them from a home that has moved."""

from pathlib import Path

import pytest

from dgprecompile.core import gpus
from dgprecompile.dry_device.engine import engine_environment
from dgprecompile.engines import find_stack
from dgprecompile.host.gpu import present_gpu
from dgprecompile.host.processes import ChildProcesses
from tests.support import engine_python, program


@pytest.mark.parametrize("server", ["dry", pytest.param("real", marks=pytest.mark.gpu)])
def test_a_server_takes_the_baked_kernels_and_reports_and_keeps_any_other(server, tmp_path):
    python, stack = engine_python("humming"), find_stack("sglang", present_gpu() or gpus.parse("h200"))
    with ChildProcesses() as children:
        dry = {**engine_environment(children, stack), "CUDA_HOME": stack.toolchain.home}
        baked = program("humming_layer", "bake", tmp_path, python=python, env={**dry, "HOME": tmp_path / "private"})
        assert baked["new"] >= 2 and not (baked["failed"] or baked["skipped"] or baked["not_covered"]), baked
        home = (tmp_path / "home").rename(tmp_path / "moved")
        device = dry if server == "dry" else {"LD_PRELOAD": ""}
        served = program("humming_layer", "serve", tmp_path, python=python, env={**device, "HOME": home})
    began, ended, built = served["said"]
    assert [began["kind"], ended["kind"], ended["jit"]] == ["compiling", "compiled", "humming"]
    kept = Path(built["folder"], "kernel.cubin")
    assert kept.read_bytes() == Path(served["other"]).read_bytes()
    assert {*map(Path, served["baked"]), kept} == set(home.glob(".humming/cache/baked/*/*/kernel.cubin"))
    assert [served["other"]] == list(map(str, home.glob(".humming/cache/*/kernel.cubin")))
