"""All that is known of each server: its flags, how it shards a model, and where it keeps its cache."""

from collections.abc import Callable
from typing import Any

from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.core.gpus import Gpu
from dgprecompile.core.switches import parse_switch
from dgprecompile.core.variables import Changes, server_variables
from dgprecompile.engines.engine import Engine
from dgprecompile.engines.sglang import Sglang
from dgprecompile.engines.vllm import Vllm
from dgprecompile.host.library import INSTALL_ADVICE, Library, library_named, package_folder
from dgprecompile.host.stack import NO_DEEP_GEMM, Stack, stack_with

# The first is the default where none is installed.
ENGINES: dict[str, Engine[Any]] = {engine.name: engine for engine in (Sglang(), Vllm())}

DEEP_GEMM_MODULES = ("deep_gemm", *(engine.own_deep_gemm for engine in ENGINES.values() if engine.own_deep_gemm))


def installed_engines() -> list[Engine[Any]]:
    return [engine for engine in ENGINES.values() if package_folder(engine.name)]


def choose_engine(name: str | None) -> Engine[Any]:
    name = next(filter(package_folder, ENGINES), next(iter(ENGINES))) if name is None else name
    if name.lower() not in ENGINES:
        raise InputError(f"the engine is {name!r}; expected {' or '.join(ENGINES)}.")
    return ENGINES[name.lower()]


def only_engine(fits: Callable[[Engine[Any]], bool] = lambda engine: True) -> Engine[Any]:
    """The engine that is meant when none is named. Of several that are installed, exactly one has to fit."""
    if len(installed := installed_engines()) < 2:
        return choose_engine(None)
    if len(fitting := list(filter(fits, installed))) != 1:
        raise InputError(
            f"{' and '.join(engine.title for engine in installed)} are both installed, and nothing says which one is "
            f"meant. Give {' or '.join(f'--engine {engine.name}' for engine in installed)}."
        )
    return fitting[0]


def find_library(engine: str | None) -> Library:
    """Find the engine's DeepGEMM, or with no `engine` any. A top-level `deep_gemm` wins over an engine's own copy."""
    if library := library_named("deep_gemm"):
        return library
    for name, owner in ENGINES.items():
        if owner.own_deep_gemm and (library := library_named(owner.own_deep_gemm)):
            if engine in (name, None):
                return library
            raise SetupError(
                f"found only {owner.title}'s DeepGEMM; {engine} needs sgl-deep-gemm. "
                f"Pass --engine {name} for {owner.title}."
            )
    raise SetupError(f"DeepGEMM is not installed; expected sgl-deep-gemm, or an engine's own copy. {INSTALL_ADVICE}")


def find_stack(engine: str | None, gpu: Gpu, changes: Changes = ()) -> Stack:
    """Find the engine's DeepGEMM and nvcc. `changes` are the variables that the server's command gives them."""
    stack = stack_with(find_library(engine) if gpu.runs_deep_gemm else NO_DEEP_GEMM, gpu, changes)
    for name in ENGINES[engine].nvrtc_switches if engine and stack.library.jit.has_nvrtc else ():
        if parse_switch(server_variables(changes).get(name, "")) is not False:
            raise SetupError(f"{name} is set, and NVRTC's kernels have other keys than nvcc's. Unset it.")
    return stack
