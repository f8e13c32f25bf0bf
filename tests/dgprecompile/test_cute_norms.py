"""CuTe DSL code that was baked with no GPU gives right results on one."""

import pytest

from dgprecompile.core import gpus
from dgprecompile.dry_device.engine import engine_environment
from dgprecompile.engines import find_stack
from dgprecompile.host.processes import ChildProcesses
from tests.support import engine_python, program


@pytest.mark.gpu
def test_flashinfers_baked_norms_agree_with_torch(tmp_path):
    python = engine_python("sglang")
    with ChildProcesses() as children:
        dry = {**engine_environment(children, find_stack("sglang", gpus.parse("h200"))), "HOME": tmp_path / "private"}
        baked = program("cute_norms", "bake", tmp_path, python=python, env=dry)["cute_dsl"]
    assert baked["new"] >= 4 and not baked["failed"]
    errors = program("cute_norms", "launch", tmp_path, python=python, env={"HOME": tmp_path / "home"})
    assert len(errors) == 6 and max(errors.values()) < 0.07, errors  # two steps of bfloat16, for values under 8
