"""The programs that nvcc would run for a kernel, as its --dryrun lists them, so that each can be run apart."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dgprecompile.host.processes import ChildProcesses

_VARIABLE = re.compile(r"(\w+)=(.*)")
_STEPS = re.compile(
    r'(?P<preprocess>.* -E .*) -o "(?P<text>kernel\.[\w.]*ii)" *\n'
    r'(?P<front_end>\S*cicc"? .*"(?P=text)" -o "kernel\.ptx") *\n'
    r'(?P<assemble>\S*ptxas"? .*"kernel\.ptx" +-o "kernel\.cubin") *'
)


class Steps(NamedTuple):
    """nvcc's three steps as shell commands, with its own quoting. Each works on files in the current folder."""

    variables: dict[str, str]
    preprocess: str  # kernel.cu to the standard output
    text: str  # the file in which cicc expects that
    front_end: str  # that file to kernel.ptx
    assemble: str  # kernel.ptx to kernel.cubin


def steps_of(children: ChildProcesses, nvcc: str, arguments: Sequence[str], folder: Path) -> Steps | None:
    """Read the steps from `nvcc --dryrun`. None if nvcc would do anything but preprocess, run cicc and assemble."""
    # With --keep the files' names are relative.
    status, said = children.run([nvcc, *arguments, "--keep", "--dryrun"], cwd=folder)
    lines = re.findall(r"(?m)^#\$ (.*)$", said)
    variables = {found[1]: found[2] for line in lines if (found := _VARIABLE.fullmatch(line))}
    commands = _STEPS.fullmatch("\n".join(line for line in lines if not _VARIABLE.fullmatch(line)))
    return Steps(variables, **commands.groupdict()) if commands and status == 0 else None
