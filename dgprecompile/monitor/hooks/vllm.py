"""vLLM's graph of its whole model, and its note of the model's class."""

import os
from typing import Any

from dgprecompile.core.stubs import replace
from dgprecompile.engines.vllm import graphs, keeping
from dgprecompile.jits.protocol import TORCH_COMPILE
from dgprecompile.jits.vllm_registry import VllmRegistry
from dgprecompile.monitor import compiles
from dgprecompile.monitor.hooks.wrapping import around, forgiven

_FACTORS = "_dgprecompile_factors"  # on a model that is about to be compiled, if its graph is to be kept


def _turn(model: Any) -> Any:
    return compiles.turn(TORCH_COMPILE, f"the model, as rank {model.vllm_config.parallel_config.rank}")


def _waiting(load: Any) -> Any:
    """Wrap the loader, so that a server which has no graph of its own waits for one that is being baked."""

    def loaded(model: Any, path: str) -> Any:
        with forgiven("vLLM"):
            if not os.path.exists(path) and compiles.is_learning():
                with _turn(model) as has_waited:
                    if has_waited and (found := graphs.find(compiles.server.roots[TORCH_COMPILE], model, load)):
                        return found[0]
                if not keeping.why_not_kept(model.vllm_config):
                    vars(model)[_FACTORS] = graphs.factors_of(model)
        return load(model, path)

    return loaded


def _keeping(aot_compile: Any) -> Any:
    def compiled(model: Any, *args: Any, **kwargs: Any) -> Any:
        name, factors = type(model).__name__, vars(model).pop(_FACTORS, None)
        with compiles.compiling(TORCH_COMPILE, name, name), keeping.collected_guards() as guards:
            graph = aot_compile(model, *args, **kwargs)
        with forgiven("vLLM"):
            if factors:
                root = compiles.server.roots[TORCH_COMPILE]
                compiles.built(TORCH_COMPILE, keeping.keep(root, model, graph, guards, factors, is_live=True))
        return graph

    return compiled


def _model(module: Any) -> None:
    target = f"{module.__name__}:TorchCompileWithNoGuardsWrapper.aot_compile"
    replace(target, _keeping)
    around(target, lambda model, *args, **kwargs: _turn(model))
    keeping.watch_guards()


def _registry(module: Any) -> None:
    target = f"{module.__name__}:_LazyRegisteredModel.inspect_model_cls"
    around(target, lambda model: compiles.turn(VllmRegistry.name, "its note"))


HOOKS = {
    "vllm.compilation.wrapper": _model,
    graphs.DECORATORS: lambda module: replace(f"{module.__name__}:_try_load_aot_compiled_fn", _waiting),
    "vllm.model_executor.models.registry": _registry,
}
