"""Puts a program that is being recorded on the dry device, where the machine has no GPU."""

import glob
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from dgprecompile.core import gpus
from dgprecompile.core.errors import InputError
from dgprecompile.dry_device.engine import engine_environment
from dgprecompile.engines import find_stack
from dgprecompile.host.gpu import present_gpu
from dgprecompile.host.processes import ChildProcesses, nameless_file

log = logging.getLogger(__name__)

# A GPU that is hidden, or whose driver fails, must not turn a real server into one that computes nothing.
_DEVICE_FILES = ("/dev/nvidia[0-9]*", "/dev/dxg")


def dry_variables(named: Sequence[str], engine: str | None, variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that put the program about to be executed on the dry device; none if there is a GPU.

    `variables` are those that it has already.
    """
    if not named or "DGPRECOMPILE_DRY_NAME" in variables or present_gpu() or any(map(glob.glob, _DEVICE_FILES)):
        return {}
    if len(set(named)) > 1:
        raise InputError(
            f"found {len(set(named))} GPUs to record on the dry device; expected one. Record each in turn."
        )
    gpu = gpus.parse(named[0])
    with ChildProcesses() as children:
        added = engine_environment(children, find_stack(engine, gpu), isolated=False)
        libraries = [_kept_open(Path(library)) for library in added["LD_PRELOAD"].split(":")]
    del added["LIBRARY_PATH"], added["DGPRECOMPILE_DRY_NCCL"]  # their folder is gone
    log.warning("found no GPU, so the program is recorded on a dry %s, where it computes nothing", gpu.name)
    preload = ":".join(filter(None, [*libraries, os.environ.get("LD_PRELOAD")]))
    return added | {"LD_PRELOAD": preload, "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", "DGPRECOMPILE_DRY_COUNT": "8"}


def _kept_open(library: Path) -> str:
    """Copy a library into an inherited, nameless file, and return its path. Nobody will be left to delete a file."""
    file = nameless_file()
    os.set_inheritable(file, True)
    with open(file, "wb", closefd=False) as stream:
        stream.write(library.read_bytes())
    return f"/proc/{os.getpid()}/fd/{file}"
