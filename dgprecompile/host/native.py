"""Builds the project's small C libraries. They take a moment, so none is kept between runs."""

from collections.abc import Sequence
from pathlib import Path

from dgprecompile.core.errors import SetupError
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.host.toolchain import host_compiler


def build_library(children: ChildProcesses, output: Path, sources: Sequence[Path], flags: Sequence[str] = ()) -> Path:
    compiler = host_compiler()
    output.parent.mkdir(exist_ok=True)
    status, said = children.run([compiler, "-shared", "-fPIC", "-pipe", "-o", output, "-x", "c", *sources, *flags])
    if status != 0:
        raise SetupError(
            f"the host compiler {compiler} could not build {sources[0].name}; it needs the C library's headers "
            f"(apt-get install g++) and room in {children.folder.parent}. It said:\n{said.strip()[-1500:]}"
        )
    return output
