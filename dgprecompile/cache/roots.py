"""Finds the folder that each JIT will use in a server."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dgprecompile.core.switches import ROOT_VARIABLE
from dgprecompile.core.variables import Variables
from dgprecompile.engines.engine import Engine
from dgprecompile.jits import OTHER_JITS


def _whole(path: str, variables: Mapping[str, str]) -> str:
    home = variables.get("HOME") or os.path.expanduser("~")
    return os.path.abspath(home + path[1:] if path == "~" or path.startswith("~/") else path)


def set_by_import(name: str, value: str) -> bool:
    """Whether a JIT has put this variable into the environment by itself."""
    return any(jit.variable == name and jit.sets_by_itself(value) for jit in OTHER_JITS.values())


def under_one_root(engine: Engine[Any], variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that DGPRECOMPILE_CACHE_ROOT stands for. One that the user has set wins."""
    if not (root := variables.get(ROOT_VARIABLE)):
        return {}
    folders = {engine.cache_variable: "deep_gemm"}
    folders |= {jit.variable: jit.name.removesuffix("_registry") for jit in OTHER_JITS.values() if jit.variable}
    # An engine or a JIT may have put its own defaults into the environment already.
    defaults = {name: _whole(path, variables) for name, path in engine.jit_defaults(Variables(variables)).items()}
    return {
        name: os.path.join(_whole(root, variables), folder)
        for name, folder in folders.items()
        if not (own := variables.get(name)) or set_by_import(name, own) or _whole(own, variables) == defaults.get(name)
    }


def settings_for(engine: Engine[Any], variables: Mapping[str, str]) -> dict[str, str]:
    """For each of the other JITs that keeps a cache, the folder that its variable names or stands for."""
    chosen = {name: value for name, value in variables.items() if not set_by_import(name, value)}
    seen = {**engine.jit_defaults(Variables(variables)), **chosen, **under_one_root(engine, variables)}
    settings = {name: jit.setting(seen) for name, jit in OTHER_JITS.items()}
    return {name: _whole(setting, variables) for name, setting in settings.items() if setting}


def made_at_import(engine: Engine[Any], variables: Mapping[str, str]) -> Path | None:
    """Inductor's folder, where the engine keeps it beside the caches. torch makes it before any plugin is loaded."""
    name = "TORCHINDUCTOR_CACHE_DIR"
    default = engine.jit_defaults(Variables(variables)).get(name)
    is_used = engine.sets_jit_defaults and not (variables.get(name) or variables.get(ROOT_VARIABLE))
    return Path(_whole(default, variables)) if default and is_used else None


def roots_for(engine: Engine[Any], variables: Mapping[str, str]) -> dict[str, Path]:
    """The cache of each of the other JITs."""
    jits = ((OTHER_JITS[name], setting) for name, setting in settings_for(engine, variables).items())
    return {jit.name: Path(setting, jit.below) for jit, setting in jits}
