"""The environment that `run` gives a server."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from dgprecompile.cache.store import Cache
from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.engines import DEEP_GEMM_MODULES, ENGINES
from dgprecompile.host import stand_ins
from dgprecompile.host.processes import make_scratch_folder, shell_safe
from dgprecompile.host.toolchain import find_toolchain

_HERE = Path(__file__).resolve().parent
_SITE = _HERE.parent / "tracing" / "site"


def check_cache_path(cache: Cache) -> None:
    if not shell_safe(cache.root):
        raise InputError(
            f"the cache folder is {str(cache.root)!r}, and on a miss DeepGEMM would hand that path to a shell "
            "unquoted. Choose a path with no spaces, quotes or $, or make a link to it that has none."
        )


def server_environment(cache: Cache, on_miss: str | None, record: Path | None) -> dict[str, str]:
    variables = ("DG_JIT_CACHE_DIR", *(engine.cache_variable for engine in ENGINES.values()))
    environment = {**os.environ, **dict.fromkeys(variables, cache.setting)}
    if "SGL_DG_CACHE_DIR" in environment:  # SGLang 0.5 copies it over the newer name
        environment["SGL_DG_CACHE_DIR"] = cache.setting
    with suppress(SetupError):  # only a bake or the monitor needs nvcc
        environment.setdefault("CUDA_HOME", find_toolchain().home)
    if on_miss:
        environment["DG_JIT_NVCC_COMPILER"] = str(_start_monitor(refuse=on_miss == "error"))
    if record:
        environment["DGPRECOMPILE_RECORD"] = os.path.abspath(record)
        environment["DGPRECOMPILE_RECORD_MODULES"] = " ".join(DEEP_GEMM_MODULES)
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")]))
    return environment


def _start_monitor(refuse: bool) -> Path:
    """DeepGEMM swallows its compiler's output, so a relay carries the monitor's lines to our stderr."""
    nvcc, folder = find_toolchain().nvcc, make_scratch_folder("dgprecompile-run-")
    folder.chmod(0o755)  # the server may become another user
    misses = folder / "misses"
    os.mkfifo(misses)
    monitor = stand_ins.monitor(folder, nvcc, misses, refuse)
    # Opened here, so that no line is lost while the relay starts.
    pipe = os.open(misses, os.O_RDWR)
    command = [sys.executable, "-I", "-S", str(_HERE / "relay.py"), str(os.getpid()), str(folder)]
    try:
        done = subprocess.run(command, stdin=pipe, stdout=subprocess.DEVNULL, start_new_session=True, check=False)
    finally:
        os.close(pipe)
    if done.returncode != 0:
        shutil.rmtree(folder)
        raise SetupError(
            f"the relay of --on-miss did not start (status {done.returncode}). Check ulimit -u, or leave --on-miss out."
        )
    return monitor
