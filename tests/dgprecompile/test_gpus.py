import platform

import pytest

from dgprecompile import plan
from dgprecompile.core import gpus
from dgprecompile.planning import planner
from tests.support import cli, entries, jit


@pytest.mark.parametrize(
    ("names", "spec"),
    [
        ("H100, h100-sxm, NVIDIA H100 80GB HBM3, h100_nvl, NVIDIA H200 NVL, gh200, nvidia gh200 120gb", "sm90:132"),
        ("h800-pcie, NVIDIA H100 PCIe", "sm90:114"),
        ("NVIDIA-H20-3e", "sm90:78"),
        ("GB200", "sm100:152"),
        ("b300, NVIDIA B300 SXM6 AC", "sm103:148"),
        ("gb300", "sm103:152"),
        ("vera-rubin, NVIDIA VR NVL72, sm107:212", "sm107:212"),
        ("rtx-pro-6000, NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "sm120:188"),
        ("rtx5090, NVIDIA GeForce RTX 5090", "sm120:170"),
        ("gb10", "sm121:48"),
    ],
)
@pytest.mark.quick
def test_names(names, spec):
    assert {gpus.parse(name).spec for name in names.split(",")} == {spec}


@pytest.mark.quick
def test_a_gpu_that_is_present_is_asked(monkeypatch):
    monkeypatch.setattr(planner, "present_gpu", lambda: gpus.Gpu("NVIDIA GB300", 10, 3, 148, 276, "NVIDIA GB300"))
    specs = [plan(shapes=["normal:256x512"], gpu=name).gpu.spec for name in ("gb300", "gb200", "sm103:152")]
    assert specs == ["sm103:148", "sm100:152", "sm103:152"]


@pytest.mark.quick
def test_a_repeated_gpu_covers_all():
    report = cli("plan", "--shape=masked:256x512x2", "--gpu=h20", "--gpu=b200", "--json").ok().json
    assert [made["gpu"] for made in report["deployments"]] == ["h20", "b200"]
    assert (len(report["shapes"]), report["engine"]) == (2, "sglang")


@pytest.mark.stack
def test_capability_12_is_counted_and_baked(tmp_path):
    options = ["--shape=normal:256x512", "--max-m=1", "--gpu=gb10", "--cache-dir", tmp_path / "jit", "--json"]
    if jit() == "old":
        cli(*options).failed(3, "has no kernels for gb10")
        return
    before = cli("plan", "--kernels", *options).ok().json
    assert (before["kernels"], before["cached"], (tmp_path / "jit").exists()) == (2, 0, False)
    assert before["estimated_seconds"] > 0
    done = cli(*options, "--allow-partial").ok()
    assert ("Bake on an aarch64 machine" in done.err) == (platform.machine() != "aarch64")
    assert any(entry.name.startswith("sm120_") for entry in entries(tmp_path / "jit"))
    after = cli("plan", "--kernels", *options).ok().json
    assert (done.json["compiled"], after["kernels"], after["cached"], after["estimated_seconds"]) == (2, 2, 2, 0)
