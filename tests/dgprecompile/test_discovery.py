import hashlib
import json
import shutil
import sys
from pathlib import Path

import pytest

from dgprecompile import plan
from dgprecompile.core import gpus
from dgprecompile.discovery.driver import discover
from dgprecompile.engines import find_library, find_stack
from dgprecompile.host.processes import ChildProcesses
from scripts import workload
from tests.support import SHARED, TINY, cli, entries, jit, program, run, stock_sweep

pytestmark = pytest.mark.stack

# Of the sorted digests of the 72 sources that a real H200 compiled, one a line.
H200_SOURCES = "7136a88426282278b083312854bd8221a9feaae50a4263c7a97d7ef1d48a235b"


def digest_of(sources):
    return hashlib.sha256("\n".join(sorted(sources)).encode()).hexdigest()


def test_the_reference_workload_has_the_kernels_that_a_real_h200_compiled():
    if find_library("sglang").version != "0.1.4.post1":
        pytest.skip("the reference was taken on the older stack")
    made, kernels = plan(shapes=workload.SHAPES, gpu="h200"), []
    with ChildProcesses() as children:
        sweeps = discover(children, find_stack("sglang", made.gpu), made.requests, 2, kernels.append)
    assert (len(kernels), digest_of(kernel.source_digest for kernel in kernels)) == (72, H200_SOURCES)
    if SHARED.is_dir():
        real = json.loads((SHARED / "reference" / "h200-workload.json").read_text())
        assert (tuple(real["shapes"]), digest_of(k["source_sha256"] for k in real["kernels"])) == (
            workload.SHAPES,
            H200_SOURCES,
        )
    for shape, sweep in sweeps.items():
        products = [ms for entry, ms in sweep.forms["rows"].items() if "transpose" not in entry]
        assert sum(map(len, products)) == (128 if shape.kind == "contiguous" else 16384), "each M has one product"


@pytest.mark.parametrize("gpu", ["h20", "b200"])
def test_discovery_finds_every_key_of_a_plain_sweep(gpu, dry, tmp_path):
    from dgprecompile.host import stand_ins

    shapes = ["normal:2112x7168", "contiguous:4096x7168x32", "masked:7168x2048x32"]
    stack, made = find_stack("sglang", gpus.parse(gpu)), plan(shapes=shapes, gpu=gpu, max_m=5000)
    with ChildProcesses() as children:
        sweeps = discover(children, stack, made.requests, 2)
    recorder = stand_ins.recorder(tmp_path, stack.toolchain.nvcc)
    stock_sweep(tmp_path, shapes, 5000, {**dry(gpu), "DG_JIT_NVCC_COMPILER": recorder}).ok()
    usual = {entry for sweep in sweeps.values() for entry in sweep.forms["rows"]}
    assert usual == {entry.name for entry in entries(tmp_path)}


def test_a_cuda_call_that_the_dry_device_lacks_is_named(dry):
    done = run(sys.executable, "-c", "import torch; torch.cuda.current_stream().query()", env=dry())
    assert (done.status, "the dry device has no cudaStreamQuery" in done.err) == (1, True)


def test_torch_without_bytecode_is_compiled_ahead(tmp_path):
    seen = program("bytecode", tmp_path / "ahead", env={"PYTHONPYCACHEPREFIX": tmp_path, "PYTHONDONTWRITEBYTECODE": 1})
    assert seen.pop("compiled_here") < 0.25 * seen.pop("modules")
    assert seen == {"sum": 6, "file_is_right": True, "children": [], "loader_is_restored": True}


def test_a_shape_that_deep_gemm_rejects(tmp_path):
    done = cli("--shape=logits:48x128", "--max-m=4", "--cache-dir", tmp_path)
    done.failed(2, "rejects logits:48x128 at M = 1")
    assert entries(tmp_path) == []


def copy_of_deep_gemm(folder, edit=""):
    """The real library, in another place; `edit` is added to the end of its __init__.py."""
    source, copy = Path(find_library("sglang").folder), folder / "deep_gemm"
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("include", "__pycache__"))
    (copy / "include").symlink_to(source / "include")
    with (copy / "__init__.py").open("a") as stream:
        stream.write(edit)
    return {"PYTHONPATH": folder}


@pytest.mark.parametrize(
    ("edit", "phrase"),
    [
        ("raise OSError('undefined symbol: _ZN3c10')", "works with one torch only"),
        ("os.abort()", "the process ended with signal 6"),
        ("torch.cuda.current_stream().query()", "cudaStreamQuery"),
        (  # as if its launches went past the dry device
            "import ctypes; own, take = fp8_gemm_nt, ctypes.CDLL('libcuda.so.1').dry_take_launches\n"
            "fp8_gemm_nt = lambda *args, **kwargs: (own(*args, **kwargs), take())",
            "no launch of that was seen",
        ),
    ],
)
def test_a_broken_installation(edit, phrase, tmp_path):
    env = {**copy_of_deep_gemm(tmp_path, edit), "CUDA_VISIBLE_DEVICES": ""}
    cli(*TINY, "--cache-dir", tmp_path / "jit", env=env).failed(3, phrase)
    assert entries(tmp_path / "jit") == []


def test_discovery_killed_for_memory_says_so(tmp_path):
    env = {**copy_of_deep_gemm(tmp_path, "os.kill(os.getpid(), 9)"), "CUDA_VISIBLE_DEVICES": ""}
    cli(*TINY, "--cache-dir", tmp_path / "jit", env=env).failed(3, "killed, as the system does when memory runs out")


def test_one_bad_part_does_not_cost_the_rest(tmp_path):
    env, recording = copy_of_deep_gemm(tmp_path, "del fp8_mqa_logits; _C.fp8_mqa_logits = None"), tmp_path / "calls"
    calls = [{"function": name, "args": [], "kwargs": {}, "settings": {}} for name in ("fp8_mqa_logits", "fp8_gemm_nt")]
    recording.write_text("".join(json.dumps({**call, "gpu": "sm90:132", "format": 1}) + "\n" for call in calls))
    options = [*TINY, "--replay", recording, "--cache-dir", tmp_path / "jit", "--json"]
    done = cli(*options, env=env).failed(1, "this DeepGEMM has no fp8_mqa_logits", "Record it again")
    assert done.json["compiled"] == len(entries(tmp_path / "jit")) == 2
    cli("verify", *options, env=env).failed(1, "this DeepGEMM has no fp8_mqa_logits")
    cli("verify", *TINY, "--cache-dir", tmp_path / "jit", env=env).ok()


def test_another_install_path_misses_only_under_the_old_jit(baked, tmp_path):
    done = cli("verify", *TINY, "--cache-dir", baked, env=copy_of_deep_gemm(tmp_path))
    done.failed(1, f"install path: {tmp_path}/deep_gemm here") if jit() == "old" else done.ok()
