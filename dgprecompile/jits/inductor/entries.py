"""Keeps the entries of Inductor's and AOTAutograd's caches, and puts them back as they are looked up.

An entry's key is a digest of its graph, its inputs' layouts, the settings and the GPU's name, and it holds its own
guards. So torch alone decides whether one fits.
"""

import importlib
import pickle
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from dgprecompile.core.imports import AfterImport
from dgprecompile.jits.inductor.generated import write_sources
from dgprecompile.jits.sources import is_whole, write

FORMAT = "v1"
_ENTRY = "entry"
_CODECACHE = "torch._inductor.codecache"
CACHES = {_CODECACHE: "FxGraphCache", "torch._functorch._aot_autograd.autograd_cache": "AOTAutogradCache"}


def take_baked_first(root: Path, on_key: Callable[[Path], None] | None = None) -> None:
    """Patch both caches to copy a key's baked entries into their own folder for it, which `on_key` is given."""

    def filled(folder_of: Callable[[str], str], key: str) -> str:
        folder = Path(folder_of(key))
        with suppress(OSError):  # it is then compiled
            for entry in (root / FORMAT / key).glob(f"*/{_ENTRY}"):
                if not (own := folder / entry.parent.name).exists() and is_whole(entry):
                    sys.modules[_CODECACHE].write_atomic(str(own), entry.read_bytes(), make_dirs=True)
        if on_key:
            on_key(folder)
        return str(folder)

    def patch(module: Any) -> None:
        with suppress(AttributeError):  # a later release compiles as usual
            cache = getattr(module, CACHES[module.__name__])
            cache._get_tmp_dir_for_key = staticmethod(partial(filled, cache._get_tmp_dir_for_key))

    AfterImport(CACHES, patch)


def settle_tritons_key() -> None:
    """Have Triton note the version of its own ptxas, as it does in a first compile.

    That version is in each of Triton's keys, and is read once. Inductor goes on to name torch's copy of ptxas, so a
    process that began by loading a graph would miss every baked kernel.
    """
    importlib.import_module("torch.utils._triton").triton_hash_with_backend()


def load_kernels_in_process() -> None:
    """Patch the loading of a baked graph to find its kernels itself. Inductor's workers have the other ptxas's keys."""

    def patch(module: Any) -> None:
        def loaded(graph: Any, *args: Any, **kwargs: Any) -> Any:
            if "cuda" not in graph.device_types:
                return load(graph, *args, **kwargs)
            settle_tritons_key()
            is_bundled = graph._triton_bundle and graph._triton_bundle.kernel_artifacts
            with module.config.patch({} if is_bundled else {"compile_threads": 1}):
                return load(graph, *args, **kwargs)

        with suppress(AttributeError):  # a later release compiles as usual
            load = module.CompiledFxGraph.after_deserialization
            if {"device_types", "_triton_bundle"} <= module.CompiledFxGraph.__dataclass_fields__.keys():
                module.CompiledFxGraph.after_deserialization = loaded

    AfterImport(["torch._inductor.output_code"], patch)


def keep(root: Path, key_folder: Path) -> list[Path]:
    """Make an artifact of each entry that torch has for one key, with its generated code for a comparison."""
    folders = []
    for entry in sorted(key_folder.glob("[!.]*")):
        folders.append(folder := _place(root, entry))
        if not is_whole(folder / _ENTRY):
            keep_one(root, entry)
            write_sources(folder, filter(None, [getattr(pickle.loads(entry.read_bytes()), "source_code", None)]))
    return folders


def keep_one(root: Path, entry: Path) -> Path:
    write((folder := _place(root, entry)) / _ENTRY, partial(shutil.copyfile, entry))
    return folder


def _place(root: Path, entry: Path) -> Path:
    return root / FORMAT / entry.parent.name / entry.name
