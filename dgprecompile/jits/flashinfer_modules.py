"""Keeps FlashInfer's built modules so that they load from any folder.

Its own cache is a ninja build, which holds whole paths and goes by the times of files. So a module's library is kept
as `prebuilt/NAME.FLAGS/SOURCES/NAME.so`, with a list of the files that it was built from, and a server loads that.
"""

import json
import logging
import os
import platform
import shutil
import subprocess
import sys
from functools import wraps
from pathlib import Path
from typing import Any

from dgprecompile.core.fingerprint import NVCC_FLAGS, digest
from dgprecompile.host.library import checksums_under, installed_checksums, package_folder
from dgprecompile.jits.protocol import SEAL
from dgprecompile.jits.sources import checksum, first_change, is_whole

log = logging.getLogger(__name__)

PREBUILT = "prebuilt"
SOURCES = "sources.json"
FORMAT = 1

_FLAG_VARIABLES = (*(f"FLASHINFER_EXTRA_{kind}FLAGS" for kind in ("C", "CUDA", "LD")), *NVCC_FLAGS)
_SPEC_FLAGS = ("extra_cflags", "extra_cuda_cflags", "extra_ldflags", "extra_include_dirs", "sources")


def _paths() -> Any:
    return sys.modules["flashinfer.jit.env"]


def _roots(workspace: Path | None = None) -> dict[str, Path | None]:
    """The folders that may be elsewhere in a server. Only a server generates its sources in the workspace."""
    packages = {name: package_folder(name) for name in ("flashinfer", "flashinfer_cubin", "tvm_ffi")}
    return {"workspace": workspace, **packages, "absolute": Path("/")}


def _place(spec: Any) -> Path:
    """The folder of all the builds of this module with these flags, for this GPU."""
    workspace = _paths().FLASHINFER_WORKSPACE_DIR
    flags = [str(flag) for name in _SPEC_FLAGS for flag in getattr(spec, name) or ()]
    flags += map(str, (getattr(spec, "extra_cuda_cflags_by_source", None) or {}).items())
    text = "\n".join(flag for flag in flags if not flag.startswith("--threads="))
    for name, root in _roots(_paths().FLASHINFER_CACHE_DIR).items():
        if root and root != Path("/"):
            text = text.replace(f"{root.resolve()}/", f"{name}:").replace(f"{root}/", f"{name}:")
    gpus = sorted(sys.modules["flashinfer.compilation_context"].CompilationContext().TARGET_CUDA_ARCHS)
    host = [platform.machine(), sys.modules["torch"].version.cuda, sys.modules["tvm_ffi"].__version__]
    key = digest([FORMAT, text, spec.needs_device_linking, gpus, host, list(map(os.environ.get, _FLAG_VARIABLES))])
    return Path(workspace, PREBUILT, f"{spec.name}.{key[:16]}")


def why_stale(folder: Path, workspace: Path | None = None) -> str | None:
    """Why a module's folder does not hold what would be built here."""
    if (folder / SOURCES).exists():
        return first_change(json.loads((folder / SOURCES).read_bytes())["sources"], _roots(workspace))
    # A ninja build that was sealed as it stood names only its flags.
    data = (package := package_folder("flashinfer")) and package / "data"
    if any(map(os.environ.get, _FLAG_VARIABLES)) or (data and installed_checksums(data) != checksums_under(data)):
        return "it was built with other flags or sources"
    return None


def find(spec: Any) -> Path | None:
    """The folder of a baked library that FlashInfer would build again just as it is."""
    folders = [file.parent for file in sorted(_place(spec).glob(f"*/{SOURCES}"))]
    if (built := spec.ninja_path.parent).joinpath(SEAL).exists():
        commands = spec.ninja_path.read_text().split()
        defines = (flag for flag in spec.extra_cuda_cflags if flag.startswith(("-D", "-O")) and " " not in flag)
        folders += [built] if all(flag in commands for flag in defines) else []
    for folder in folders:
        if not why_stale(folder, _paths().FLASHINFER_CACHE_DIR) and is_whole(folder / f"{spec.name}.so"):
            return folder
    return None


def keep(spec: Any) -> Path:
    """Copy a library that ninja has just built into a folder of its own, and return that."""
    built = spec.ninja_path.parent
    said = subprocess.run(["ninja", "-C", built, "-t", "deps"], capture_output=True, text=True, check=True).stdout
    read = {(built / line.strip()).resolve() for line in said.splitlines() if line.startswith(" ")}
    roots = {name: root.resolve() for name, root in _roots(_paths().FLASHINFER_CACHE_DIR).items() if root}
    # The toolkit's and the system's headers are left out: a server need not have them.
    own = {Path(source).resolve() for source in spec.sources}
    folders = [Path(folder).resolve() for folder in spec.extra_include_dirs or ()] + [file.parent for file in own]
    sources = []
    for file in sorted(read | own):
        name = next(name for name, root in roots.items() if file.is_relative_to(root))
        if not file.is_relative_to(built.resolve()) and (name != "absolute" or any(map(file.is_relative_to, folders))):
            sources.append([name, str(file.relative_to(roots[name])), checksum(file)])
    folder = _place(spec) / digest(sources)[:16]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    shutil.copyfile(spec.jit_library_path, folder / f"{spec.name}.so")
    (folder / SOURCES).write_text(json.dumps({"format": FORMAT, "sources": sources}))
    return folder


def load_baked(core: Any) -> None:
    """Have `flashinfer.jit.core` look for a baked library before it builds one."""
    build_and_load = core.JitSpec.build_and_load

    @wraps(build_and_load)
    def baked_first(spec: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if hasattr(spec, "ninja_path") and not spec.is_aot and (folder := find(spec)):
                module = spec.load(library := folder / f"{spec.name}.so")
                # Some callers open the library again by its path, to give it a loader of cubins.
                spec.get_library_path, spec.get_library_paths = lambda: library, lambda: (library,)
                return module
        except Exception as error:
            log.warning("FlashInfer builds %s, since the baked one does not load: %s", spec.name, error)
        return build_and_load(spec, *args, **kwargs)

    core.JitSpec.build_and_load = baked_first
