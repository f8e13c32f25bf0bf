import platform
import sys

import pytest

from dgprecompile import InputError, plan
from dgprecompile.core import gpus
from dgprecompile.dry_device.library import device_variables
from dgprecompile.host.native import build_library
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.planning import planner
from tests.dgprecompile.configs import TOY_MIXTRAL, write
from tests.support import ROOT, cli, entries, jit, run

QWEN = "Qwen/Qwen3-32B-FP8"
NVML = ROOT / "dgprecompile" / "dry_device" / "nvml.c"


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
        ("A100, a100-80gb, NVIDIA A100-SXM4-40GB, NVIDIA A100 80GB PCIe, a800, sm80:108, SM_80:108", "sm80:108"),
        ("l40s, NVIDIA L40, NVIDIA RTX 6000 Ada Generation", "sm89:142"),
        ("rtx3090, RTX 3090, NVIDIA GeForce RTX 3090", "sm86:82"),
        ("rtx-4090", "sm89:128"),
        ("t4, Tesla T4", "sm75:40"),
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


@pytest.mark.parametrize(
    ("label", "name"),
    [
        ("NVIDIA-A100-SXM4-80GB", "a100"),
        ("nvidia-tesla-a100", "a100-40gb"),
        ("p4de.24xlarge", "a100"),
        ("ml.g6e.12xlarge", "l40s"),
        ("g6.xlarge", "l4"),
        ("nvidia-l4", "l4"),
    ],
)
@pytest.mark.quick
def test_labels(label, name):
    assert gpus.of_label(label).name == name


@pytest.mark.quick
def test_an_sm_count_stands_for_a_real_card(monkeypatch):
    assert plan(QWEN, gpu="sm80:108", allow_empty=True).gpu.cuda_name == "NVIDIA A100-SXM4-80GB"
    monkeypatch.setattr(planner, "present_gpu", lambda: gpus.KNOWN["a100-pcie-40gb"])
    for name in (None, "sm80:108"):
        gpu = plan(QWEN, gpu=name, allow_empty=True).gpu
        assert (gpu.cuda_name, gpu.memory_gib) == ("NVIDIA A100-PCIE-40GB", 39)


@pytest.mark.parametrize("name", ["a100", "l40s", "h200"])
def test_nvml_gives_the_sm_count(name):
    script = "from dgprecompile.host.gpu import present_gpu; print(present_gpu().spec)"
    with ChildProcesses() as children:
        nvml = build_library(children, children.folder / "libnvidia-ml.so.1", [NVML], ["-w"])
        env = {"LD_LIBRARY_PATH": nvml.parent, "CUDA_VISIBLE_DEVICES": 0, **device_variables(gpus.KNOWN[name])}
        assert run(sys.executable, "-c", script, env=env).ok().out.strip() == gpus.KNOWN[name].spec


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
@pytest.mark.quick
def test_a_gpu_without_deep_gemm_has_no_shapes_and_no_gaps(engine, tmp_path):
    for model in (QWEN, write(tmp_path, TOY_MIXTRAL)):
        made = plan(model, "--brand-new-flag", engine=engine, gpu="l40s", allow_empty=True)
        assert (made.shapes, made.gaps, made.inputs.wanted) == ((), (), False)
    with pytest.raises(InputError, match="does not run on l40s, where only --all-jits"):
        plan(QWEN, engine=engine, gpu="l40s")
    with pytest.raises(InputError, match="does not run on a100; expected Hopper"):
        plan(shapes=["normal:256x512"], engine=engine, gpu="a100")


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
