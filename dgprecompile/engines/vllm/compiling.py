"""Compiles vLLM's model for one rank, as a server would, in a build's own process."""

import importlib
import inspect
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from dgprecompile.core.fingerprint import digest
from dgprecompile.core.stubs import replace
from dgprecompile.engines.vllm import graphs, readings
from dgprecompile.jits.inductor import MODEL, TRACED
from dgprecompile.jits.inductor.generated import write_sources
from dgprecompile.jits.inductor.untimed import NotStored
from dgprecompile.jits.protocol import TORCH_COMPILE, Builds
from dgprecompile.jits.sources import checksum

_WRAPPER = "vllm.compilation.wrapper:TorchCompileWithNoGuardsWrapper"
_INDEX = "vllm_compile_cache.py"


class Compiled(BaseException):
    """Ends the engine's start, once there is no more to compile."""


def why_not_kept(config: Any) -> str | None:
    """Why a server with this config would keep no graph of the kind that a bake makes."""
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


class Models:
    """The models that a rank compiles: its part of the target, and any draft."""

    def __init__(self, builds: Builds) -> None:
        self._builds, self._root = builds, builds.root(TORCH_COMPILE)
        self._waiting: set[Any] = set()
        self._folders: list[Path] = []
        self._guards: list[Any] = []

    def compile(self, start_engine: Callable[[], None]) -> list[Path]:
        """Start the engine, until it has compiled or loaded each model. Returns their artifacts."""
        os.environ["VLLM_CACHE_ROOT"] = tempfile.mkdtemp()  # what another rank compiled would hide its sources
        graphs.find_pieces_by_name(importlib.import_module("vllm.compilation.compiler_interface"))
        replace(f"{_WRAPPER}.__init__", lambda own: lambda *args, **kwargs: self._set_up(own, *args, **kwargs))
        replace(f"{_WRAPPER}.aot_compile", lambda own: lambda *args, **kwargs: self._keep(own, *args, **kwargs))
        replace(f"{graphs.DECORATORS}:_try_load_aot_compiled_fn", lambda load: partial(self._load, load))
        replace("torch.compiler:skip_all_guards_unsafe", lambda drop: partial(self._note, drop))
        with suppress(Compiled):
            start_engine()
        for model in self._waiting:
            self._builds.leave(TORCH_COMPILE, f"{type(model).__name__}, since vLLM's first run does not save its graph")
        return self._folders

    def _set_up(self, set_up: Any, model: Any, **options: Any) -> None:
        self._waiting.add(model)
        set_up(model, **options)

    def _note(self, drop: Any, guards: list[Any]) -> Any:
        self._guards += guards
        return drop(guards)

    def _done(self, model: Any, folder: Path) -> None:
        self._folders.append(folder)
        self._waiting.remove(model)
        if not self._waiting:
            raise Compiled

    def _load(self, load: Any, model: Any, path: str) -> Any:
        self._factors = graphs.factors_of(model)  # compiling changes some of them
        if found := graphs.find(self._root, model, load):
            self._done(model, found[1])
        return found and found[0]

    def _keep(self, aot_compile: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if off := graphs.disabled_passes(model):
            raise NotStored(f"{' and '.join(off)} turned itself off here, and might not in the server")
        sources, self._guards = list[str](), []
        with patch("torch._inductor.graph.GraphLowering.save_output_code", sources.append):
            graph = aot_compile(model, *args, **kwargs)
        read, traced = readings.of_guards(model, self._guards), _traced_files(graph)
        if not read:
            raise NotStored("Dynamo did not say what it read of the model")
        if any(value.startswith("dgprecompile.") for value in (*read.values(), *(f"{own[0]}." for own in traced))):
            raise NotStored("it calls what a rehearsal has to replace")
        folder = graphs.key_folder(self._root, self._factors) / digest([read, traced])[:16]
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        graph.save_compiled_function(str(folder / MODEL))
        pieces = Path(model.vllm_config.compilation_config.local_cache_dir)
        for file in pieces.glob("artifact_*"):
            shutil.copyfile(file, folder / file.name)
        for index in pieces.glob(_INDEX):
            (folder / _INDEX).write_text(index.read_text().replace(f"{pieces}/", ""))
        note = {"factors": self._factors, "prefix": pieces.name}
        for name, data in {graphs.NOTE: note, graphs.READINGS: read, TRACED: traced}.items():
            (folder / name).write_text(json.dumps(data))
        write_sources(folder, sources)
        self._done(model, folder)
        return graph


def _traced_files(graph: Any) -> list[tuple[str, str, str | None]]:
    files = set()
    for source in graph.source_info().inlined_sources:
        package, file = source.module.partition(".")[0], inspect.getfile(sys.modules[source.module])
        for folder in getattr(sys.modules[package], "__path__", ())[:1]:
            files.add((package, os.path.relpath(file, folder), checksum(file)))
    return sorted(files)
