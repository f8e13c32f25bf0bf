"""`--all-jits`: each JIT by itself, and then a real engine's caches through every command."""

import pytest

from dgprecompile.core import gpus
from dgprecompile.dry_device.engine import engine_environment
from dgprecompile.engines import find_stack
from dgprecompile.host.processes import ChildProcesses
from scripts.live_server import compiled_between, products
from tests.support import jit, paired_python, program


@pytest.mark.stack
def test_each_jit_hits_what_was_built_for_it(tmp_path):
    python, home = paired_python("sglang"), tmp_path / "home"
    with ChildProcesses() as children:
        stack = find_stack("sglang", gpus.parse("h200"))
        env = {**engine_environment(children, stack), "CUDA_HOME": stack.toolchain.home}
        env["PATH"] = f"{python.parent}:{children.environment['PATH']}"
        built = program("other_jits", "bake", tmp_path, python=python, env={**env, "HOME": tmp_path / "private"})
        before = products(home)
        # Triton asks where the driver is, and this is one of the usual places.
        env["TRITON_LIBCUDA_PATH"] = "/usr/lib64"
        program("other_jits", "serve", tmp_path, python=python, env={**env, "HOME": home})
    assert set(built) == {"triton", "sglang", "flashinfer", *["tilelang"] * (jit() == "new")}
    for outcome in built.values():
        assert outcome["units"] and not outcome["failed"] and not outcome["skipped"]
    assert compiled_between({}, before)["triton"].count("fill") == 4
    assert built["triton"]["not_covered"] == ["timing the candidates of fill"]
    assert compiled_between(before, products(home)) == {}
    assert products(tmp_path / "private") == {}
