"""Shell scripts that take nvcc's place in DG_JIT_NVCC_COMPILER, whose path is in no cache key."""

import shlex
from pathlib import Path

ARGUMENTS_FILE = "nvcc.arguments"
MONITOR_NAME = "dgprecompile-monitor"
MONITORED_NVCC = "DGPRECOMPILE_MONITORED_NVCC"  # the compiler behind the monitor's stand-in
REFUSED = "DGPRECOMPILE_REFUSED"  # the JITs whose compiles the monitor refuses

# DeepGEMM asks for the version on every start, hit or miss, and keys its cache by the answer.
_PROLOGUE = """\
#!/bin/sh
nvcc={nvcc}
[ "$1" = --version ] && exec "$nvcc" --version
source= output= previous=
for argument; do
    case $previous in -o | --output-file) output=$argument ;; esac
    case $argument in *.cu) source=$argument ;; esac
    previous=$argument
done
"""


def write(path: Path, nvcc: str, body: str) -> Path:
    path.write_text(_PROLOGUE.format(nvcc=shlex.quote(nvcc)) + body)
    path.chmod(0o755)
    return path


def forbidding(folder: Path, nvcc: str) -> Path:
    """Write an nvcc that compiles nothing."""
    return write(folder / "forbid-nvcc", nvcc, 'echo "dgprecompile: refused to compile $source" && exit 1\n')


def recorder(folder: Path, nvcc: str, placeholder: Path | None = None) -> Path:
    """Write an nvcc that notes its arguments beside the source, and gives a placeholder. For private caches only."""
    fill = f"cat {shlex.quote(str(placeholder))}" if placeholder else 'echo "placeholder for $source"'
    body = f"""printf '%s\\0' "$@" >"${{source%/*}}/{ARGUMENTS_FILE}" && {fill} >"$output"\n"""
    return write(folder / "record-nvcc", nvcc, body)
