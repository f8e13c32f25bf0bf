"""Small functions under torch.compile: baked on the dry device, and hit by the real torch."""

import re
import shutil
from types import SimpleNamespace

import pytest

from dgprecompile.core import gpus
from dgprecompile.dry_device.engine import engine_environment
from dgprecompile.engines import find_stack
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.jits.inductor.generated import sources_in
from tests.support import program

pytestmark = pytest.mark.stack


@pytest.fixture(scope="module")
def functions(tmp_path_factory):
    with ChildProcesses() as children:
        device = engine_environment(children, find_stack("sglang", gpus.parse("h200")))
        home = tmp_path_factory.mktemp("home")

        def run(*words, home=home, workers=1):
            return program("functions", *words, env={**device, "HOME": home, "TORCHINDUCTOR_COMPILE_THREADS": workers})

        baked = run("bake", 2)
        shutil.rmtree(baked["scratch"])
        yield SimpleNamespace(run=run, home=home, **baked)


def test_graphs_are_hit_in_another_home_whatever_order_traffic_has(functions, tmp_path):
    home = shutil.copytree(functions.home, tmp_path / "home")
    assert functions.run("serve", 1, home=home, workers=2) == {"hits": 4, "misses": 0, "kernels": 0}
    files = [file for file in functions.home.rglob("*") if file.suffix != ".so" and file.is_file()]
    assert not [file for file in files if functions.scratch.encode() in file.read_bytes()]


def test_a_graph_derived_for_another_gpu_is_its_own_compile_and_a_damaged_one_is_passed_over(functions, tmp_path):
    home = shutil.copytree(functions.home, tmp_path / "home")
    [baked] = home.rglob("baked")
    sources = sources_in(baked)
    for entry in baked.rglob("entry"):
        entry.write_bytes(entry.read_bytes().replace(b"2.5", b"3.5") + b" ")
    assert functions.run("serve", 1, home=home) == {"hits": 0, "misses": 4, "kernels": 0}
    shutil.rmtree(baked)
    own = sources_in(baked.parent)
    at_start = [{source for source in found if "_sum_" in source} for found in (sources, own)]
    assert len(at_start[0]) == 4 and at_start[1] == {source for source in at_start[0] if "set_device(1)" in source}


def test_what_needs_a_timing_or_a_stub_is_left_to_the_server(functions):
    why = dict(line.split(", since ") for line in functions.left if ", since " in line)
    timed = "a graph of product", "a graph of around_a_product"
    stubbed = "a graph of stubbed", "a graph of around_a_module"
    assert functions.failed == [] and why.keys() == {*timed, "apart", *stubbed}
    remedy = "Set AUTOTUNE=0 and TORCHINDUCTOR_SHAPE_PADDING=0 for the server and the bake."
    assert {why[name] for name in timed} == {f"Inductor chooses some of its code by timing it. {remedy}"}
    assert "timing the candidates of its kernels, and compiling those that it adds" in functions.left
    assert "whether to merge" in why["apart"] and '"benchmark_combo_kernel":false' in why["apart"]
    assert {why[name] for name in stubbed} == {"it calls what a rehearsal has to replace"}
    assert "product, for the sizes of the first request that reaches it" in functions.left


def test_a_graph_that_needs_a_timing_or_a_stub_costs_its_function_no_other(functions):
    [baked] = functions.home.rglob("baked")
    tuned = [source for source in sources_in(baked) if "'coordinate_descent_tuning': True" in source]
    named = sorted(re.search(r"triton_poi_fused_([a-z]+)", source)[1] for source in tuned)
    assert named == ["add", "add", "mul", "mul"]  # for each of two GPUs
    assert not [source for source in sources_in(baked) if "aten.mm" in source]
    assert sum("triton_poi_fused_cos" in source for source in sources_in(baked)) == 2
