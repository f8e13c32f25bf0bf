import os
import shutil

import pytest
from hypothesis import settings

from dgprecompile.core import gpus
from dgprecompile.dry_device.library import dry_environment
from dgprecompile.engines import find_stack
from dgprecompile.host.processes import ChildProcesses
from tests.support import SMALL, cli, has_hopper

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_hopper():
        pytest.skip("needs an H100 or H200")


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    """No test reads the developer's settings, or writes to their caches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        for name in list(os.environ):
            if name.startswith(("DG_", "DJ_", "SGLANG_", "VLLM_", "XDG_CACHE", "HF_HOME", "DGPRECOMPILE")):
                patch.delenv(name) if name != "DGPRECOMPILE_ENVS" else None
        yield


@pytest.fixture(scope="session")
def dry():
    """`dry(gpu)` gives the variables that put a program on the dry device."""
    with ChildProcesses() as children:
        yield lambda gpu="h200": dry_environment(children, find_stack("sglang", gpus.parse(gpu)))


@pytest.fixture(params=["dry", pytest.param("real", marks=pytest.mark.gpu)])
def device(request, dry):
    """Runs a test on the dry device, and on a real GPU where there is one."""
    return dry() if request.param == "dry" else {}


@pytest.fixture(scope="session")
def baked(tmp_path_factory):
    """A cache for SMALL. Read it only; `cache` is a copy to change."""
    folder = tmp_path_factory.mktemp("baked")
    cli(*SMALL, "--cache-dir", folder).ok()
    return folder


@pytest.fixture
def cache(baked, tmp_path):
    return shutil.copytree(baked, tmp_path / "copy")
