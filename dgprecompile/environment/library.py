"""Finds the DeepGEMM that an engine will import, without importing it."""

from __future__ import annotations

import hashlib
import importlib.util
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from dgprecompile.errors import SetupError

_VENDORED = "vllm.third_party.deep_gemm"

# Each sgl-deep-gemm wheel is built against one torch.
_TORCH_FOR = {"0.1.0": "2.11", "0.1.4.post1": "2.11", "0.1.5.post3": "2.13", "0.2.0": "2.13", "0.2.3.post2": "2.14"}

_INSTALL = (
    "Run dgprecompile with the server's own Python, or install a stack from the project's folder: "
    "pip install '.[default]'."
)


@dataclass(frozen=True)
class Library:
    module: str
    folder: str
    version: str
    jit: str  # "old", or "new" for DeepJIT
    digest: str  # of its native code, its own headers and the Python that holds its defaults

    def torch_problem(self) -> str | None:
        found, wanted = torch_version(), _TORCH_FOR.get(self.version) if self.module == "deep_gemm" else None
        if found is None:
            return f"torch is not installed; DeepGEMM {self.version} needs it. {_INSTALL}"
        if "+cpu" in found or "+rocm" in found:
            return f"found torch {found}; expected a CUDA build, which needs no GPU to install. {_INSTALL}"
        if wanted and not found.startswith(wanted + "."):
            return (
                f"found torch {found}, but sgl-deep-gemm {self.version} is built for torch {wanted}. "
                f"Install that torch, or the sgl-deep-gemm that goes with yours."
            )
        return None


def package_folder(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).absolute().parent if spec and spec.origin and spec.submodule_search_locations else None


def _assigned_version(file: Path) -> str | None:
    try:
        found = re.search(r"^__version__ = (?:version = )?['\"]([^'\"]+)", file.read_text("utf-8"), re.MULTILINE)
    except OSError:
        return None
    return found[1] if found else None


def torch_version() -> str | None:
    folder = package_folder("torch")
    return _assigned_version(folder / "version.py") if folder else None


def engine_version(engine: str) -> str | None:
    folder = package_folder(engine)
    return _assigned_version(folder / "_version.py") if folder else None


def find_library(engine: str) -> Library:
    """A top-level `deep_gemm` wins in both engines; vLLM falls back to its own copy."""
    if folder := package_folder("deep_gemm"):
        return _describe("deep_gemm", folder)
    vllm = package_folder("vllm")
    vendored = vllm / "third_party" / "deep_gemm" if vllm else None
    if vendored is not None and vendored.is_dir():
        if engine == "vllm":
            return _describe(_VENDORED, vendored)
        raise SetupError(f"found only vLLM's DeepGEMM; {engine} needs sgl-deep-gemm. Pass --engine vllm for vLLM.")
    raise SetupError(f"DeepGEMM is not installed; expected sgl-deep-gemm, or vLLM with its own copy. {_INSTALL}")


@lru_cache
def _describe(module: str, folder: Path) -> Library:
    native = sorted(folder.glob("*.so"))
    if not native or not (folder / "include").is_dir():
        raise SetupError(
            f"{folder} has no compiled library and headers, so it is not a built DeepGEMM. "
            "The PyPI project is sgl-deep-gemm, not deep-gemm."
        )
    digest, jit = hashlib.sha256(), "old"
    for file in (*native, *sorted(folder.glob("*.py")), *sorted(folder.glob("include/deep_gemm/**/*.*"))):
        data = file.read_bytes()
        digest.update(f"{file.name}:{len(data)}:".encode())
        digest.update(data)
        if file.suffix == ".so" and b"deep_jit" in data:
            jit = "new"
    stamp = folder / "VERSION"
    version = stamp.read_text().strip() if stamp.is_file() else _assigned_version(folder / "__init__.py")
    return Library(module, str(folder), version or "unknown", jit, digest.hexdigest())
