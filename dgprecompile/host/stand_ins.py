"""Shell scripts that take nvcc's place in DG_JIT_NVCC_COMPILER, whose path is in no cache key."""

import shlex
from pathlib import Path

ARGUMENTS_FILE = "nvcc.arguments"
MONITOR_NAME = "dgprecompile-monitor"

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


def _write(path: Path, nvcc: str, body: str) -> Path:
    path.write_text(_PROLOGUE.format(nvcc=shlex.quote(nvcc)) + body)
    path.chmod(0o755)
    return path


def recorder(folder: Path, nvcc: str, placeholder: Path | None = None) -> Path:
    """Write an nvcc that notes its arguments beside the source, and gives a placeholder. For private caches only."""
    fill = f"cat {shlex.quote(str(placeholder))}" if placeholder else 'echo "placeholder for $source"'
    body = f"""printf '%s\\0' "$@" >"${{source%/*}}/{ARGUMENTS_FILE}" && {fill} >"$output"\n"""
    return _write(folder / "record-nvcc", nvcc, body)


def monitor(folder: Path, nvcc: str, log: Path, refuse: bool) -> Path:
    """Write an nvcc that logs the kernel's name and template arguments, if it can, then compiles it or refuses to."""
    body = f"""\
kernel=$(tr -d ' \\n' <"$source" | sed -e 's/.*(&//' -e 's/);.*//' | cut -c 1-2000)
note() {{ printf '%s\\n' "$1" 2>/dev/null 1<>{shlex.quote(str(log))}; }}
"""
    if refuse:
        body += """\
message="dgprecompile: refused to compile $kernel, which is not in the cache"
note "$message"
printf '%s\\n' "$message"
exit 1
"""
    else:
        body += """\
note "dgprecompile: compiling $kernel, which is not in the cache"
exec "$nvcc" "$@"
"""
    return _write(folder / MONITOR_NAME, nvcc, body)
