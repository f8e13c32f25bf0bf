"""Hands a baked graph of the whole model to vLLM's own loader.

vLLM's key holds the home folder, the model's path and many settings that change no code. Ours is made of the same
factors, without those that the table of settings calls harmless, so a graph is found wherever the server runs.
"""

import copy
import importlib
import json
import logging
import os
import platform
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dgprecompile.core.fingerprint import digest
from dgprecompile.core.imports import AfterImport
from dgprecompile.engines.vllm import readings
from dgprecompile.engines.vllm.settings import TABLE
from dgprecompile.jits.inductor import MODEL, Inductor
from dgprecompile.jits.inductor.entries import FORMAT
from dgprecompile.jits.protocol import SEAL
from dgprecompile.jits.sources import is_whole

log = logging.getLogger("vllm.dgprecompile")

# Files beside the model's. Where vLLM keeps each piece of the graph apart, those and their index are there too.
NOTE, READINGS = "graph.json", "readings.json"

DECORATORS = "vllm.compilation.decorators"
_PLACES = ("model", "model_weights", "model_tag")
_PLACES_IN_A_CONFIG = ("_name_or_path", "_commit_hash", "auto_map")
_MOST_SHOWN = 5


def _is_harmless(field: str) -> bool:
    row = TABLE.row_of(f"--{field.replace('_', '-')}")
    return field in _PLACES or field in TABLE.arguments or bool(row and row.effect == "harmless")


def _without_harmless(config: Any) -> Any:
    """A copy of vLLM's config, or of a part of it, with None for all that changes no code."""
    if hasattr(config, "to_json_string"):
        vars(config := copy.copy(config)).update(dict.fromkeys(_PLACES_IN_A_CONFIG))
    elif is_dataclass(config) and (hasattr(config, "compile_factors") or hasattr(config, "compute_hash")):
        own = vars(config := copy.copy(config))
        own.update({name: None if _is_harmless(name) else _without_harmless(value) for name, value in own.items()})
    return config


def factors_of(model: Any) -> dict[str, str]:
    """The parts of a model's key, each as a digest."""
    import torch
    from vllm import envs
    from vllm.compilation.compiler_interface import get_inductor_factors

    config, parallel = _without_harmless(model.vllm_config), model.vllm_config.parallel_config
    if hasattr(config, "compile_factors"):
        parts = {name: own if isinstance(own, dict) else {"": own} for name, own in config.compile_factors().items()}
        found = {f"{part} config {name}".strip(): value for part, own in parts.items() for name, value in own.items()}
    else:
        names = ("model", "cache", "parallel", "compilation", "attention", "kernel")
        found = {f"{name} config": getattr(config, f"{name}_config").compute_hash() for name in names}
        found["config"] = config.compute_hash()
    variables = {name: value for name, value in envs.compile_factors().items() if name not in TABLE.variables}
    found |= {name: value for name, value in variables.items() if TABLE.may_change_kernels(name)}
    found |= {
        "class": sys.modules[DECORATORS]._model_hash_key(model.forward),
        "rank": (parallel.rank, parallel.data_parallel_index),
        "GPU's index": torch.cuda.current_device(),
        "GPU's SMs": torch.cuda.get_device_properties().multi_processor_count,
        "GPU's name, torch, Triton or Inductor's settings": get_inductor_factors(),
        "Python": platform.python_version(),
    }
    return {name: digest(repr(value))[:16] for name, value in found.items()}


def key_folder(root: Path, factors: dict[str, str]) -> Path:
    """It holds an artifact for each model that has these factors, such as two drafts of one target."""
    return root / FORMAT / f"vllm-{digest(factors)[:32]}"


def disabled_passes(model: Any) -> list[str]:
    """The passes that turn themselves off for want of other GPUs, which leaves vLLM's key as it was."""
    from vllm.compilation.passes.pass_manager import PostGradPassManager
    from vllm.config import set_current_vllm_config

    if model.vllm_config.parallel_config.world_size == 1:
        return []
    # It is kept, since a pass frees the all-reduce's workspace as it goes.
    manager = vars(model)["_dgprecompile_passes"] = PostGradPassManager()
    with set_current_vllm_config(model.vllm_config):
        manager.configure(model.vllm_config)
    return [type(own).__name__ for own in manager.passes if getattr(own, "disabled", False)]


def _unfit(folder: Path, model: Any) -> list[str]:
    """Why an artifact with the right key is not this model's graph."""
    files = json.loads((folder / SEAL).read_bytes())["sha256"]
    if damaged := [name for name in files if not is_whole(folder / name)]:
        return [f"{folder / name} is damaged" for name in damaged]
    if changed := Inductor().why_missed(folder):
        return [changed]
    differences = readings.differences(model, json.loads((folder / READINGS).read_bytes()))
    # A live server's graph is as good as one from vLLM's own cache, and this check has every rank take part.
    if differences or json.loads((folder / NOTE).read_bytes()).get("is_live"):
        return differences
    return [f"{name} is off here" for name in disabled_passes(model)]


def _load(folder: Path, model: Any, load: Callable[[Any, str], Any]) -> Any:
    """Load an artifact. vLLM writes beside the pieces, so it is shown a temporary folder with links to them."""
    settings, parallel = model.vllm_config.compilation_config, model.vllm_config.parallel_config
    earlier, prefix = settings.cache_dir, json.loads((folder / NOTE).read_bytes())["prefix"]
    with tempfile.TemporaryDirectory(prefix="dgprecompile-") as settings.cache_dir:
        pieces = Path(settings.cache_dir, f"rank_{parallel.rank}_{parallel.data_parallel_index}", prefix)
        pieces.mkdir(parents=True)
        (pieces / "computation_graph.py").touch()  # or it would print the whole graph
        for file in folder.iterdir():
            (pieces / file.name).symlink_to(file)
        try:
            return load(model, str(folder / MODEL))
        finally:
            settings.cache_dir = earlier


def find(root: Path, model: Any, load: Callable[[Any, str], Any]) -> tuple[Any, Path] | None:
    """A model's baked graph, loaded, and its artifact. If others are baked, it logs how the nearest differs."""
    factors, reasons = factors_of(model), list[list[str]]()
    for folder in (seal.parent for seal in sorted(key_folder(root, factors).glob(f"*/{SEAL}"))):
        if not (unfit := _unfit(folder, model)) and (graph := _load(folder, model, load)) is not None:
            return graph, folder
        reasons.append(unfit or ["vLLM could not load it"])
    for note in () if reasons else (root / FORMAT).glob(f"vllm-*/*/{NOTE}"):
        baked = json.loads(note.read_bytes())["factors"]
        reasons.append([f"{name} differs" for name in baked | factors if baked.get(name) != factors.get(name)])
    if reasons:
        nearest = "; ".join(min(reasons, key=len)[:_MOST_SHOWN])
        log.warning("dgprecompile: no baked graph fits %s. Of the nearest: %s", type(model).__name__, nearest)
    return None


def _baked_first(root: Path, load: Any, model: Any, path: str) -> Any:
    try:
        if found := find(root, model, load):
            return found[0]
    except Exception as error:
        log.warning("dgprecompile: the baked graphs cannot be looked up: %s: %s", type(error).__name__, error)
    return load(model, path)


def find_pieces_by_name(compilers: Any) -> None:
    """Patch vLLM to look for a piece beside its index. 0.26 goes by a whole path, and dies once that has moved."""
    load = compilers.InductorStandaloneAdaptor.load

    def beside_the_index(adaptor: Any, handle: Any, *args: Any, **kwargs: Any) -> Any:
        return load(adaptor, (handle[0], os.path.join(adaptor.cache_dir, handle[0])), *args, **kwargs)

    compilers.InductorStandaloneAdaptor.load = beside_the_index


def patch_server(root: Path) -> None:
    def patch(decorators: Any) -> None:
        with suppress(AttributeError, ImportError):  # a later release compiles as usual
            find_pieces_by_name(importlib.import_module("vllm.compilation.compiler_interface"))
            decorators._try_load_aot_compiled_fn = partial(_baked_first, root, decorators._try_load_aot_compiled_fn)

    AfterImport([DECORATORS], patch)
