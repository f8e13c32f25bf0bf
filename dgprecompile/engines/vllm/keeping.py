"""Makes an artifact of the graph that vLLM has just compiled, in a bake or in a live server."""

import inspect
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from dgprecompile.core.fingerprint import digest
from dgprecompile.core.stubs import replace
from dgprecompile.engines.vllm import graphs, readings
from dgprecompile.jits.inductor import MODEL, TRACED
from dgprecompile.jits.sources import checksum

_INDEX = "vllm_compile_cache.py"

_collecting: list[list[Any]] = []


class UncheckableError(Exception):
    """Says why a later server could not tell whether a graph fits its model."""


def why_not_kept(config: Any) -> str | None:
    """Why a server with this config would keep no graph of the kind that we do."""
    from vllm import envs
    from vllm.compilation.compiler_interface import is_compile_cache_enabled
    from vllm.config import CompilationMode

    settings = config.compilation_config
    if (settings.mode, settings.backend) != (CompilationMode.VLLM_COMPILE, "inductor"):
        return "only vLLM's default mode and backend are baked"
    if not (envs.VLLM_USE_AOT_COMPILE and envs.VLLM_USE_STANDALONE_COMPILE):
        return "VLLM_USE_AOT_COMPILE or VLLM_USE_STANDALONE_COMPILE is off"
    if not is_compile_cache_enabled(settings.inductor_compile_config) or settings.compile_cache_save_format != "binary":
        return "vLLM's compile cache is off, or is not in its binary format"
    return "its guards are kept, by evaluate_guards" if settings.dynamic_shapes_config.evaluate_guards else None


def watch_guards() -> None:
    """Let `collected_guards` see Dynamo's guards before vLLM drops them. Call it before a model is made."""

    def note(drop: Any, guards: list[Any]) -> Any:
        for collected in _collecting:
            collected.extend(guards)
        return drop(guards)

    replace("torch.compiler:skip_all_guards_unsafe", lambda drop: partial(note, drop))


@contextmanager
def collected_guards() -> Iterator[list[Any]]:
    """Yields a list that takes the guards of a compile inside the block."""
    _collecting.append([])
    try:
        yield _collecting[-1]
    finally:
        _collecting.pop()


def keep(root: Path, model: Any, graph: Any, guards: Iterable[Any], factors: dict[str, str], is_live: bool) -> Path:
    """Write the artifact, and return its folder. `factors` are from before the compile, which changes some of them."""
    read, traced = readings.of_guards(model, guards), _traced_files(graph)
    if not read:
        raise UncheckableError("Dynamo did not say what it read of the model")
    if any(value.startswith("dgprecompile.") for value in (*read.values(), *(f"{own[0]}." for own in traced))):
        raise UncheckableError("it calls what dgprecompile has replaced")
    folder = graphs.key_folder(root, factors) / digest([read, traced])[:16]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    graph.save_compiled_function(str(folder / MODEL))
    pieces = Path(model.vllm_config.compilation_config.local_cache_dir)
    for file in pieces.glob("artifact_*"):
        shutil.copyfile(file, folder / file.name)
    for index in pieces.glob(_INDEX):
        (folder / _INDEX).write_text(index.read_text().replace(f"{pieces}/", ""))
    note = {"factors": factors, "prefix": pieces.name, **({"is_live": True} if is_live else {})}
    for name, data in {graphs.NOTE: note, graphs.READINGS: read, TRACED: traced}.items():
        (folder / name).write_text(json.dumps(data))
    return folder


def _traced_files(graph: Any) -> list[tuple[str, str, str | None]]:
    files = set()
    for source in graph.source_info().inlined_sources:
        package, file = source.module.partition(".")[0], inspect.getfile(sys.modules[source.module])
        for folder in getattr(sys.modules[package], "__path__", ())[:1]:
            files.add((package, os.path.relpath(file, folder), checksum(file)))
    return sorted(files)
