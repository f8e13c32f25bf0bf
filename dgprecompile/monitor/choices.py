"""Keeps what an autotuner has chosen, as an artifact of its JIT: `tuned/v1/KEY/DIGEST/choice.json`.

Two servers may choose differently, so each choice has a folder of its own, and no writer replaces another's.
"""

import hashlib
import sys
from collections.abc import Callable
from pathlib import Path

from dgprecompile.core.fingerprint import digest
from dgprecompile.jits.sources import is_whole, write
from dgprecompile.monitor import compiles

FORMAT = "v1"
_FILE = "choice.json"


def _place(jit: str, key: object) -> Path:
    torch, triton = sys.modules["torch"], sys.modules.get("triton")
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    versions = [str(torch.__version__), triton and triton.__version__]
    return (
        compiles.server.roots[jit]
        / "tuned"
        / FORMAT
        / digest([gpu.name, gpu.multi_processor_count, versions, key])[:32]
    )


def find(jit: str, key: object, progress: Callable[[bytes], int] = len) -> bytes | None:
    """The choice for this key on this model of GPU. Every rank takes the same: that of the tuning that got furthest."""
    if not compiles.server.roots:
        return None
    compiles.wait_for_store()
    found = [file.read_bytes() for file in _place(jit, key).glob(f"*/{_FILE}") if is_whole(file)]
    return max(found, key=lambda choice: (progress(choice), choice), default=None)


def keep(jit: str, key: object, choice: bytes) -> None:
    if compiles.is_learning():
        folder = _place(jit, key) / hashlib.sha256(choice).hexdigest()[:16]
        write(folder / _FILE, lambda path: path.write_bytes(choice))
        compiles.built(jit, folder)
