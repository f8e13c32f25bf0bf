"""vLLM's graph of its whole model, and its note of the model's class."""

import os
from typing import Any

from dgprecompile.core.stubs import replace
from dgprecompile.engines.vllm import graphs
from dgprecompile.jits.protocol import TORCH_COMPILE
from dgprecompile.jits.vllm_registry import VllmRegistry
from dgprecompile.monitor import compiles
from dgprecompile.monitor.hooks.wrapping import around, forgiven


def _model(module: Any) -> None:
    def compiling(model: Any, *args: Any, **kwargs: Any) -> Any:
        return compiles.compiling(TORCH_COMPILE, type(model).__name__, type(model).__name__)

    around(f"{module.__name__}:TorchCompileWithNoGuardsWrapper.aot_compile", compiling)


def _loader(module: Any) -> None:
    """A server that has no graph of its own waits for one that is being baked."""

    def waiting(load: Any) -> Any:
        def loaded(model: Any, path: str) -> Any:
            with forgiven(module.__name__):
                rank = model.vllm_config.parallel_config.rank
                if not os.path.exists(path):
                    with compiles.turn(TORCH_COMPILE, f"the model, as rank {rank}") as has_waited:
                        if has_waited and (found := graphs.find(compiles.server.roots[TORCH_COMPILE], model, load)):
                            return found[0]
            return load(model, path)

        return loaded

    replace(f"{module.__name__}:_try_load_aot_compiled_fn", waiting)


def _registry(module: Any) -> None:
    target = f"{module.__name__}:_LazyRegisteredModel.inspect_model_cls"
    around(target, lambda model: compiles.turn(VllmRegistry.name, "its note"))


HOOKS = {
    "vllm.compilation.wrapper": _model,
    graphs.DECORATORS: _loader,
    "vllm.model_executor.models.registry": _registry,
}
