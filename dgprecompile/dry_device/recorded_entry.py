"""Reads a kernel out of the entry that DeepGEMM and the recorder left in the private cache."""

import json
import os
from pathlib import Path

from dgprecompile.core.errors import SetupError
from dgprecompile.core.kernels import ENTRY_NAME, Kernel
from dgprecompile.host.stand_ins import ARGUMENTS_FILE


def read_kernel(folder: Path, recorder: str, nvcc: str) -> Kernel:
    if not ENTRY_NAME.fullmatch(folder.name):
        raise SetupError(
            f"DeepGEMM made a cache entry named {folder.name!r}; expected NAME.HASH. "
            "This DeepGEMM is newer than dgprecompile: upgrade dgprecompile."
        )
    source = (folder / "kernel.cu").read_bytes()
    if folder.is_symlink():  # an entry of the real cache
        return Kernel(folder.name, source, (), None)

    # DeepGEMM compiled in a temporary folder, which is gone. Neither it nor the recorder may be named later.
    arguments = os.fsdecode((folder / ARGUMENTS_FILE).read_bytes()).split("\0")[:-1]
    temporary = next(os.path.dirname(argument) for argument in arguments if argument.endswith(".cu")) + "/"
    meta = None
    if (folder / "meta.json").exists():
        text = (folder / "meta.json").read_text().replace(temporary, "").replace(recorder, json.dumps(nvcc)[1:-1])
        if json.loads(text).get("compiler_options", {}).get("post_hook"):
            raise SetupError(
                f"DeepGEMM edits {folder.name} with a script after nvcc, which dgprecompile cannot do. "
                "Leave this shape to DeepGEMM."
            )
        meta = text.encode()
    return Kernel(folder.name, source, tuple(a.removeprefix(temporary) for a in arguments), meta)
