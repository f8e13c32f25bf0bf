"""Starts the monitor for this process and all that it starts."""

import os
import secrets
import shutil
import sys
from collections.abc import MutableMapping
from pathlib import Path

from dgprecompile.core.errors import SetupError
from dgprecompile.host.detached import start_detached
from dgprecompile.host.processes import make_scratch_folder
from dgprecompile.host.stand_ins import MONITOR_NAME, MONITORED_NVCC, REFUSED
from dgprecompile.host.toolchain import Toolchain
from dgprecompile.monitor import journal, nvcc

_PARENT = str(Path(__file__).resolve().parents[2])
_RELAY = f"import sys; sys.path.append({_PARENT!r}); from dgprecompile.monitor.relay import main; main()"
_COMPILERS = ("DG_JIT_NVCC_COMPILER", "TRTLLM_DG_NVCC_COMPILER")


def start(toolchain: Toolchain | None, names_all: bool, refused: list[str]) -> dict[str, str]:
    """Start the relay, and return the variables that the server needs. Raises SetupError."""
    folder = make_scratch_folder("dgprecompile-run-")
    try:
        folder.chmod(0o711)  # the server may become another user
        (file := folder / secrets.token_hex(16)).touch()
        file.chmod(0o666)
        added = {journal.VARIABLE: str(file), **({REFUSED: " ".join(refused)} if refused else {})}
        if toolchain:
            nvcc.write_scripts(folder, toolchain.nvcc, toolchain.home, refused)
            added |= {MONITORED_NVCC: toolchain.nvcc, _COMPILERS[0]: str(nvcc.script_for("deep_gemm", folder))}
        command = [sys.executable, "-I", "-S", "-c", _RELAY, str(os.getpid()), "all" if names_all else "late"]
        start_detached(command, {**os.environ, **added}, keeps_stderr=True, unseen=names_all)
    except OSError as error:
        shutil.rmtree(folder)
        raise SetupError(f"the monitor did not start ({error.strerror}). Check ulimit -u, and TMPDIR's room.") from None
    return added


def is_running() -> bool:
    """Whether a monitor hears this process. Ray copies a server's variables to nodes where they name nothing."""
    return os.path.isfile(journal.path())


def leave(variables: MutableMapping[str, str]) -> None:
    """Put back the compilers that a monitor has stood in for."""
    for name in (name for name in _COMPILERS if os.path.basename(variables.get(name, "")) == MONITOR_NAME):
        del variables[name]
        if name == _COMPILERS[0] and MONITORED_NVCC in variables:
            variables[name] = variables[MONITORED_NVCC]
