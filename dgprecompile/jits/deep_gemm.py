"""DeepGEMM's entries. Each is a folder with one kernel's source and cubin."""

from pathlib import Path

from dgprecompile.core import elf
from dgprecompile.core.deep_gemm_layouts import layout_of
from dgprecompile.core.kernels import Kernel
from dgprecompile.jits.protocol import Jit

_BLANK_INSTRUCTION = bytes(16)  # no compiler emits it, and a crash can leave a file's blocks so


class DeepGemm(Jit):
    name, required = "deep_gemm", ("kernel.cu", "kernel.cubin")

    def is_sealed(self, name: str) -> bool:
        return name in (*self.required, "meta.json", ".committed")

    def is_input(self, name: str) -> bool:
        return name == "kernel.cu"

    def check(self, folder: Path) -> str | None:
        for name in (*self.required, *layout_of(folder.name).markers):
            if not (folder / name).exists():
                return f"{name} is missing"
            if name in self.required and not (folder / name).stat().st_size:
                return f"{name} is empty"
        try:
            code = elf.machine_code((folder / "kernel.cubin").read_bytes())
        except ValueError as problem:
            return f"kernel.cubin {problem}"
        return "kernel.cubin has zeros in its code" if any(_BLANK_INSTRUCTION in t for t in code.values()) else None


def files_of(kernel: Kernel, cubin: bytes) -> dict[str, bytes]:
    """The files that DeepGEMM would have written."""
    files = {"kernel.cu": kernel.source, "kernel.cubin": cubin, **dict.fromkeys(layout_of(kernel.entry).markers, b"")}
    return files if kernel.meta is None else {**files, "meta.json": kernel.meta}
