"""Compiles vLLM's model for one rank, as a server would, in a build's own process."""

import importlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from dgprecompile.core.stubs import replace
from dgprecompile.engines.vllm import graphs, keeping
from dgprecompile.jits.inductor.generated import write_sources
from dgprecompile.jits.inductor.untimed import NotStored
from dgprecompile.jits.protocol import TORCH_COMPILE, Builds

_WRAPPER = "vllm.compilation.wrapper:TorchCompileWithNoGuardsWrapper"
_SAVES_CODE = "torch._inductor.graph.GraphLowering.save_output_code"


class Compiled(BaseException):
    """Ends the engine's start, once there is no more to compile."""


class Models:
    """The models that a rank compiles: its part of the target, and any draft."""

    def __init__(self, builds: Builds) -> None:
        self._builds, self._root = builds, builds.root(TORCH_COMPILE)
        self._waiting: set[Any] = set()
        self._folders: list[Path] = []

    def compile(self, start_engine: Callable[[], None]) -> list[Path]:
        """Start the engine, until it has compiled or loaded each model. Returns their artifacts."""
        os.environ["VLLM_CACHE_ROOT"] = tempfile.mkdtemp()  # what another rank compiled would hide its sources
        graphs.find_pieces_by_name(importlib.import_module("vllm.compilation.compiler_interface"))
        replace(f"{_WRAPPER}.__init__", lambda own: lambda *args, **kwargs: self._set_up(own, *args, **kwargs))
        replace(f"{_WRAPPER}.aot_compile", lambda own: lambda *args, **kwargs: self._keep(own, *args, **kwargs))
        replace(f"{graphs.DECORATORS}:_try_load_aot_compiled_fn", lambda load: partial(self._load, load))
        keeping.watch_guards()
        with suppress(Compiled):
            start_engine()
        for model in self._waiting:
            self._builds.leave(TORCH_COMPILE, f"{type(model).__name__}, since vLLM's first run does not save its graph")
        return self._folders

    def _set_up(self, set_up: Any, model: Any, **options: Any) -> None:
        self._waiting.add(model)
        set_up(model, **options)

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
        sources = list[str]()
        with patch(_SAVES_CODE, sources.append), keeping.collected_guards() as guards:
            graph = aot_compile(model, *args, **kwargs)
        try:
            folder = keeping.keep(self._root, model, graph, guards, self._factors, is_live=False)
        except keeping.UncheckableError as why:
            raise NotStored(str(why)) from None
        write_sources(folder, sources)
        self._done(model, folder)
        return graph
