"""The script that stands in for nvcc, for the JITs that run it from C++ and so have no hook in Python."""

import hashlib
import os
from pathlib import Path

from dgprecompile.core.fingerprint import NVCC_FLAGS
from dgprecompile.host import stand_ins
from dgprecompile.monitor import journal

# What changes a kernel's code under the same key, in any JIT.
_UNKEYED = (*NVCC_FLAGS, "TRITON_KERNEL_OVERRIDE")

# A kernel's name is cut down to what needs no escape in JSON. TensorRT-LLM's is that of its source's folder.
_NAMES = {
    "deep_gemm": """tr -d ' \\n' <"$source" | sed -e 's/.*(&//' -e 's/);.*//'""",
    "trtllm": """basename "${source%/*}" | sed 's/_[^_]*_[^_]*$//'""",
}
_REPORT = """\
kernel=$(NAME | tr -cd '[:alnum:]_:<>,.()*&+-' | cut -c 1-2000)
now() { date +%s.%N | sed 's/\\.[^0-9]*$//'; }
sum() { sha256sum | cut -d ' ' -f 1; }
common=$(printf '"jit": "JIT", "kernel": "%s", "key": "%s", "began": %s, "pid": %s, "sidecar": "%s"' \\
    "$kernel" "$kernel" "$(now)" $PPID "$SIDECAR")
send() {
    [ -f "$JOURNAL" ] && printf '{"kind": "%s", "time": %s, %s%s}\\n' "$1" "$(now)" "$common" "$2" >>"$JOURNAL"
} 2>/dev/null
"""
_REFUSE = """\
send refused
printf '%s\\n' "dgprecompile: refused to compile $kernel, which is not in the cache"
exit 1
"""
_COMPILE = """\
send compiling
"$nvcc" "$@"
status=$?
send compiled
[ $status = 0 ] && [ -f "$output" ] &&
    send built ", \\"cubin\\": \\"$(sum <"$output")\\", \\"flags\\": \\"$(printf %s "FLAGS" | sum)\\"" 2>/dev/null
exit $status
"""


def flags_digest() -> str:
    """A digest of the variables that change code and no key. The script works out the same."""
    return hashlib.sha256(os.fsencode(" ".join(os.environ.get(name, "") for name in _UNKEYED))).hexdigest()


def script_for(jit: str, folder: Path) -> Path:
    return folder / jit / stand_ins.MONITOR_NAME


def write_scripts(folder: Path, nvcc: str, home: str, refused: list[str]) -> None:
    """Write one for each such JIT. DeepGEMM's runs `nvcc`, and TensorRT-LLM's that of the toolkit in `home`."""
    for jit, name in _NAMES.items():
        body = _REPORT + (_REFUSE if jit in refused else _COMPILE)
        values = {"NAME": name, "JOURNAL": journal.VARIABLE, "SIDECAR": journal.SIDECAR, "JIT": jit}
        for word, value in {**values, "FLAGS": " ".join(f"${name}" for name in _UNKEYED)}.items():
            body = body.replace(word, value)
        (script := script_for(jit, folder)).parent.mkdir()
        script.parent.chmod(0o755)
        stand_ins.write(script, nvcc if jit == "deep_gemm" else f"{home}/bin/nvcc", body)
