"""The environment that `run` gives a server."""

from __future__ import annotations

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from dgprecompile import stand_ins
from dgprecompile.cache.store import Cache
from dgprecompile.environment.toolchain import find_toolchain
from dgprecompile.errors import InputError, SetupError
from dgprecompile.processes import make_scratch_folder, shell_safe

_HERE = Path(__file__).resolve().parent


def check_cache_path(cache: Cache) -> None:
    if not shell_safe(cache.root):
        raise InputError(
            f"the cache folder is {str(cache.root)!r}, and on a miss DeepGEMM would hand that path to a shell "
            "unquoted. Choose a path with no spaces, quotes or $, or make a link to it that has none."
        )


def server_environment(cache: Cache, on_miss: str | None, record: Path | None) -> dict[str, str]:
    # SGLang overwrites the first from the second.
    environment = {**os.environ, "DG_JIT_CACHE_DIR": cache.setting, "SGLANG_DG_CACHE_DIR": cache.setting}
    with suppress(SetupError):  # only a bake or the monitor needs nvcc
        environment.setdefault("CUDA_HOME", find_toolchain().home)
    if on_miss:
        environment["DG_JIT_NVCC_COMPILER"] = str(_start_monitor(refuse=on_miss == "error"))
    if record:
        environment["DGPRECOMPILE_RECORD"] = os.path.abspath(record)
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_HERE / "site"), os.environ.get("PYTHONPATH")]))
    return environment


def _start_monitor(refuse: bool) -> Path:
    """DeepGEMM swallows its compiler's output, so a relay carries the monitor's lines to our stderr."""
    nvcc, folder = find_toolchain().nvcc, make_scratch_folder("dgprecompile-run-")
    misses = folder / "misses"
    os.mkfifo(misses)
    monitor = stand_ins.monitor(folder, nvcc, misses, refuse)
    # Opened here, so that no line is lost while the relay starts.
    pipe = os.open(misses, os.O_RDWR)
    command = [sys.executable, "-I", "-S", str(_HERE / "relay.py"), str(os.getpid()), str(folder)]
    subprocess.run(command, stdin=pipe, stdout=subprocess.DEVNULL, start_new_session=True, check=True)
    os.close(pipe)
    return monitor
