"""What keeps the product working with a new release of an engine, and on a new machine."""

from dataclasses import replace

import pytest
import yaml

from dgprecompile.core.errors import SetupError
from dgprecompile.engines import ENGINES
from dgprecompile.engines.tested import is_newer, newest_tested, read_results
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.host.toolchain import find_toolchain
from dgprecompile.jits.cuda_libraries import build_variables
from scripts import check_releases
from scripts.release_install import loosened
from tests.dgprecompile.configs import TOY, write
from tests.support import ROOT, TINY, cli, engine_python, entries, fake_nvcc, forbidden_nvcc, paired_python, run


@pytest.mark.stack
@pytest.mark.parametrize("engine", ENGINES)
def test_the_dry_device_has_every_cuda_function_that_deep_gemm_can_call(engine):
    script = "from scripts.check_releases import describe_stack; describe_stack()"
    assert run(paired_python(engine), "-c", script).last_json["lacking"] == []


def test_the_dry_device_has_every_driver_function_with_which_flashinfers_fp8_gemm_loads_a_kernel(dry):
    """Its module takes minutes to build, so only its source is read."""
    script = """
import ctypes, json, re
from dgprecompile.host.library import package_folder
source = package_folder("flashinfer") / "data/csrc/nv_internal/tensorrt_llm/deep_gemm/runtime.cuh"
called = set(re.findall(r"\\b(cu[A-Z]\\w+)\\(", source.read_text()))
print(json.dumps({name: hasattr(ctypes.CDLL("libcuda.so.1"), name) for name in called}))
"""
    has = run(engine_python("vllm"), "-c", script, env=dry()).last_json
    assert has["cuKernelGetName"] and all(has.values())


def test_vllms_deep_gemm_launches_what_was_baked(dry, tmp_path):
    """Its cubins are loaded from memory."""
    python, cache = engine_python("vllm"), tmp_path / "jit"
    cli(*TINY, "--cache-dir", cache, python=python).ok()
    script = (
        "import json, sys; from dgprecompile.engines import find_library; from warmup.adapter import import_deep_gemm;"
        "import_deep_gemm('deep_gemm', find_library('vllm').folder);"
        "from scripts.stock_sweep import sweep; sweep('normal:256x512', range(1, 17));"
        "import ctypes; take = ctypes.CDLL('libcuda.so.1').dry_take_launches; take.restype = ctypes.c_char_p;"
        "print(json.dumps(sorted(set(take().decode().split()))))"
    )
    env = {**dry(), **forbidden_nvcc(tmp_path), "DG_JIT_CACHE_DIR": cache}
    assert run(python, "-c", script, env=env).last_json == [str(entry / "kernel.cubin") for entry in entries(cache)]


@pytest.mark.quick
def test_the_manuals_table_is_that_of_the_stored_results():
    assert check_releases.TABLE.findall(check_releases.MANUAL.read_text()) == [check_releases.table(read_results())]
    assert all(map(newest_tested, ENGINES))


@pytest.mark.quick
def test_the_workflow_checks_every_engine_on_a_schedule():
    workflow = yaml.safe_load((ROOT / ".github" / "workflows" / "newest-engines.yml").read_text())
    assert "schedule" in workflow[True]  # YAML reads `on` so
    assert workflow["jobs"]["check"]["strategy"]["matrix"]["engine"] == list(ENGINES)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("version", "newer"),
    [("0.36.1", True), ("0.100.0", True), ("1.0rc1", True), ("0.36.0.post1+cu130", False), ("0.4.9", False)],
)
def test_releases_are_compared_by_their_numbers(version, newer):
    assert is_newer(version, "0.36.0") is newer


@pytest.mark.parametrize("later", [False, True])
def test_doctor_says_when_the_engine_is_newer_than_any_tested(later, tmp_path):
    version = "99.0.0" if later else newest_tested("vllm")
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").touch()
    (tmp_path / "vllm" / "_version.py").write_text(f"__version__ = {version!r}\n")
    env = {"PYTHONPATH": tmp_path, "CUDA_HOME": tmp_path}  # with no nvcc, it compiles nothing
    checks = cli("doctor", "--engine=vllm", "--gpu=h200", "--json", env=env).json["checks"]
    [check] = [check for check in checks if check["name"] == "engine"]
    assert (check["status"], f"is newer than {newest_tested('vllm')}" in check["detail"]) == (
        "warning" if later else "ok",
        later,
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("said", "nearer"),
    [
        ("ERROR: No matching distribution found for a-b==2", ["A_b[x]<=2; os_name == 'posix'", "c==1", "d>=3"]),
        ("The user requested c==1\nThe user requested d>=3", ["A_b[x]==2; os_name == 'posix'", "c<=1", "d>=3"]),
        ("ERROR: No matching distribution found for d>=3", ["A_b[x]==2; os_name == 'posix'", "c==1"]),
        (
            "that satisfies the requirement e>=1 (from f->c[x]==1) (from versions: 0.1)",
            ["A_b[x]==2; os_name == 'posix'", "c<=1", "d>=3"],
        ),
        ("ERROR: No space left on device", ["A_b[x]==2; os_name == 'posix'", "c==1", "d>=3"]),
    ],
)
def test_only_the_pins_that_do_not_install_are_given_up(said, nearer):
    assert loosened(["A_b[x]==2; os_name == 'posix'", "c==1", "d>=3"], said) == nearer


@pytest.fixture
def bare_toolkit():
    if (find_toolchain().headers() / "curand.h").exists():
        pytest.skip("needs a toolkit without cuRAND")


def test_wheels_of_another_cuda_release_are_not_used(bare_toolkit, tmp_path):
    env = {**fake_nvcc(tmp_path, version="echo release 13.9, V13.9.1"), "HOME": tmp_path, "HF_HUB_OFFLINE": 1}
    given = {"python": engine_python("vllm"), "env": env}
    phrases = ("lacks curand.h", "wheels here are for CUDA 13.0", "apt-get install libcurand-dev-13-9")
    cli("bake", "--all-jits", "--model", write(tmp_path, TOY), *TINY[1:], **given).failed(3, *phrases)
    assert not list(tmp_path.rglob("rehearsals/*"))
    checks = cli("doctor", "--gpu=h200", "--json", **given).json["checks"]
    [check] = [check for check in checks if check["name"] == "libraries"]
    assert check["status"] == "warning" and all(phrase in check["detail"] for phrase in phrases)


def test_the_wheels_of_cuda_12_each_have_a_folder(bare_toolkit, tmp_path, monkeypatch):
    def install(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text("#define CUDART_VERSION  12090\n")

    install("flashinfer/__init__.py", "nvidia/cuda_runtime/include/cuda_runtime_api.h")
    install("nvidia/cuda_nvrtc/include/nvrtc.h", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
    install("nvidia/cublas/include/cublas_v2.h", *(f"nvidia/cublas/lib/libcublas{lt}.so.12" for lt in ("", "Lt")))
    monkeypatch.syspath_prepend(tmp_path)
    toolchain = replace(find_toolchain(), release=(12, 9))
    with ChildProcesses() as children:
        with pytest.raises(SetupError, match=r"libcurand-dev-12-9, or pip install 'cuda-toolkit\[cudart,curand]==12.9"):
            build_variables(children, toolchain, {})
        install("nvidia/curand/include/curand.h")
        found = build_variables(children, toolchain, {"CPLUS_INCLUDE_PATH": "/mine"})
    assert found["CPLUS_INCLUDE_PATH"].split(":")[:3] == [
        "/mine",
        str(toolchain.headers()),
        f"{tmp_path}/nvidia/curand/include",
    ]
