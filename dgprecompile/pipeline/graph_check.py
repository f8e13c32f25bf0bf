"""`verify --compare-graphs`: has the real server compile for itself, and compares its code with the bake's."""

import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dgprecompile.cache.artifacts import Artifact
from dgprecompile.cache.local import Cache
from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.core.secrets import hide
from dgprecompile.engines.engine import Engine
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.jits.inductor.generated import sources_in
from dgprecompile.jits.protocol import TORCH_COMPILE

log = logging.getLogger(__name__)

_FOLDERS = ("TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")


def compare_graphs(
    command: Sequence[str], engine: Engine[Any], cache: Cache, artifacts: Iterable[Artifact]
) -> tuple[int, list[str]]:
    """The number of graphs that the server compiled until it was ready, and a problem for each that was not baked."""
    if not (baked := sources_in(*(found.folder for found in artifacts if found.jit == TORCH_COMPILE))):
        raise InputError(
            "the bake stored no graph, so --compare-graphs has none to compare. See what it left to the server."
        )
    log.info("starting the server with empty caches for torch.compile, until it is ready")
    with ChildProcesses() as children:
        empty = {name: children.folder / name.lower() for name in _FOLDERS}
        _run_until_ready(children, command, engine, {**empty, engine.cache_variable: cache.setting})
        if not (own := sources_in(*empty.values())):
            raise InputError(
                f"the server compiled no graph into the empty caches. Its command must not set {' or '.join(_FOLDERS)}."
            )
        differing = [file for source, file in own.items() if source not in baked]
        kept = Path(tempfile.mkdtemp(prefix="dgprecompile-graphs-")) if differing else None
        copies = [shutil.copy(file, kept) for file in differing if kept]
    return len(own), [f"the server generated {copy}, and the bake has no graph with that code" for copy in copies]


def _run_until_ready(
    children: ChildProcesses, command: Sequence[str], engine: Engine[Any], variables: dict[str, Path | str]
) -> None:
    own = {name: os.environ[name] for name in ("LD_PRELOAD",) if name in os.environ}
    own |= {name: str(value) for name, value in variables.items()} | {"PYTHONUNBUFFERED": "1"}
    with (output := children.folder / "log").open("wb") as stream:
        try:
            server = children.start(command, own, cwd=None, stdout=stream, stderr=stream)
        except OSError as error:
            raise SetupError(f"cannot start {command[0]}: {error.strerror}. Run this on the server's node.") from None
    while server.poll() is None and engine.ready_line.encode() not in output.read_bytes():
        with suppress(subprocess.TimeoutExpired):
            server.wait(0.5)
    if server.returncode:
        said = hide(output.read_text(errors="replace")[-2000:])
        raise SetupError(f"the server ended with status {server.returncode} before it was ready. It said:\n{said}")
    children.kill()
