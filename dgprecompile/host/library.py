"""Finds DeepGEMM and other packages, without importing them."""

import hashlib
import importlib.util
import os
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from dgprecompile.core.deep_gemm_layouts import NEW_JIT, OLD_JIT, Layout
from dgprecompile.core.errors import SetupError
from dgprecompile.core.fingerprint import KNOWN_VARIABLES

# Each sgl-deep-gemm wheel is built against one torch.
_TORCH_FOR = {"0.1.0": "2.11", "0.1.4.post1": "2.11", "0.1.5.post3": "2.13", "0.2.0": "2.13", "0.2.3.post2": "2.14"}

INSTALL_ADVICE = (
    "Run dgprecompile with the server's own Python, or install a stack from the project's folder: "
    "pip install '.[default]'."
)


@dataclass(frozen=True)
class Library:
    module: str
    folder: str
    version: str
    jit: Layout
    digest: str  # of its native code, its own headers and the Python that holds its defaults

    def reads(self, variable: str) -> bool:
        """Whether this is one of DeepGEMM's own variables, and not another program's."""
        return variable in KNOWN_VARIABLES or _spells(Path(self.folder), variable)

    def torch_problem(self) -> str | None:
        found, wanted = torch_version(), _TORCH_FOR.get(self.version) if self.module == "deep_gemm" else None
        if found is None:
            return f"torch is not installed; DeepGEMM {self.version} needs it. {INSTALL_ADVICE}"
        if "+cpu" in found or "+rocm" in found:
            return f"found torch {found}; expected a CUDA build, which needs no GPU to install. {INSTALL_ADVICE}"
        if wanted and not found.startswith(wanted + "."):
            return (
                f"found torch {found}, but sgl-deep-gemm {self.version} is built for torch {wanted}. "
                f"Install that torch, or the sgl-deep-gemm that goes with yours."
            )
        return None


@lru_cache
def _spells(folder: Path, variable: str) -> bool:
    """Finds the variables of a build that is newer than our list, as strings in its code."""
    name = os.fsencode(variable)
    strings = [b"\0" + name + b"\0", b'"' + name + b'"', b"'" + name + b"'"]
    if name[3:].startswith(b"JIT_"):  # the new JIT adds the prefix as it runs
        strings.append(b"\0" + name[3:] + b"\0")
    # A compiler may store a long name in pieces of 16 bytes.
    if len(name) >= 16 and not any(known.startswith(variable[:16]) for known in KNOWN_VARIABLES):
        strings.append(name[:16])
    files = (file.read_bytes() for file in (*folder.glob("*.so"), *folder.glob("*.py")))
    return any(string in data for data in files for string in strings)


def package_folder(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).absolute().parent if spec and spec.origin and spec.submodule_search_locations else None


@lru_cache
def checksums_under(folder: Path) -> dict[str, bytes]:
    """The SHA-256 of each file but bytecode, by its path from the folder."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names if not name.endswith(".pyc"))
    return {str(f.relative_to(folder)): hashlib.sha256(f.read_bytes()).digest() for f in files if f.is_file()}


def installed_checksums(folder: Path) -> dict[str, bytes] | None:
    """What `checksums_under` gives for a package's folder that is as its wheel left it. None if it has no wheel."""
    import base64
    import csv

    folder = folder.resolve()
    for site in folder.parents:
        prefix = f"{folder.relative_to(site)}/"
        for record in site.glob("*.dist-info/RECORD"):
            if prefix in (text := record.read_text("utf-8")):
                rows = (row for row in csv.reader(text.splitlines()) if row[0].startswith(prefix) and row[1])
                listed = {row[0].removeprefix(prefix): row[1].partition("=")[2] + "=" for row in rows}
                return {name: base64.urlsafe_b64decode(listed[name]) for name in listed}
    return None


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


def library_named(module: str) -> Library | None:
    package, *inner = module.split(".")
    folder = package_folder(package)
    return _describe(module, folder.joinpath(*inner)) if folder and folder.joinpath(*inner).is_dir() else None


@lru_cache
def _describe(module: str, folder: Path) -> Library:
    native = sorted(folder.glob("*.so"))
    if not native or not (folder / "include").is_dir():
        raise SetupError(
            f"{folder} has no compiled library and headers, so it is not a built DeepGEMM. "
            "The PyPI project is sgl-deep-gemm, not deep-gemm."
        )
    digest, jit = hashlib.sha256(), OLD_JIT
    for file in (*native, *sorted(folder.glob("*.py")), *sorted(folder.glob("include/deep_gemm/**/*.*"))):
        data = file.read_bytes()
        digest.update(f"{file.name}:{len(data)}:".encode())
        digest.update(data)
        if file.suffix == ".so" and b"deep_jit" in data:
            jit = NEW_JIT
    stamp = folder / "VERSION"
    version = stamp.read_text().strip() if stamp.is_file() else _assigned_version(folder / "__init__.py")
    return Library(module, str(folder), version or "unknown", jit, digest.hexdigest())
