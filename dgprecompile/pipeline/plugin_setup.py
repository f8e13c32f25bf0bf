"""The variables that make the plugin load what a bake covered, and whether the engine will load the plugin."""

import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from dgprecompile.core.errors import InputError
from dgprecompile.core.plan import Plan
from dgprecompile.core.variables import Variables
from dgprecompile.core.warmup import MAX_M
from dgprecompile.engines import ENGINES
from dgprecompile.engines.engine import Engine
from dgprecompile.host.library import engine_version
from dgprecompile.pipeline.folders import open_cache
from dgprecompile.pipeline.targets import group
from dgprecompile.planning.extra_calls import parse_shape

log = logging.getLogger(__name__)


def plugin_variables(options: Mapping[str, Any]) -> dict[str, str]:
    """The plugin's variables for the command line's options. Paths are absolute, as a server may change its folder."""
    model = options.get("model")
    remote = options.get("remote")
    values = {
        "REMOTE": os.path.abspath(os.path.expanduser(remote)) if remote and "://" not in remote else remote,
        "REMOTE_READ_ONLY": "1" if options.get("remote_read_only") else None,
        "MODEL": os.path.abspath(model) if model and os.path.exists(model) else model,
        "MAX_M": options.get("max_m"),
        "MODE": options.get("mode"),
        "NUM_SMS": shlex.join(map(str, options.get("num_sms") or ())),
        "SHAPES": shlex.join(options.get("shapes") or ()),
        "REPLAY": shlex.join(map(os.path.abspath, options.get("replay") or ())),
        "ALL_JITS": "0" if options.get("from_engine") is False else None,
        "MEMORY_BUDGET": options.get("memory_budget"),
    }
    given = {name: value for name, value in values.items() if value not in (None, "")}
    given |= {"REMOTE": ""} if remote == "" else {}  # which turns the variable's store off
    return {f"DGPRECOMPILE_{name}": str(value) for name, value in given.items()}


def read_additions(variables: Variables) -> dict[str, Any]:
    """The planner's options that those variables add to a server's own flags."""

    def listed(name: str, parse: Any) -> list[Any]:
        try:
            return [parse(word) for word in shlex.split(variables.get(name, ""))]
        except (InputError, ValueError) as problem:
            raise InputError(f"{name} is {variables[name]!r}: {problem}") from None

    return {
        "model": variables.get("DGPRECOMPILE_MODEL"),
        "num_sms": listed("DGPRECOMPILE_NUM_SMS", int),
        "shapes": listed("DGPRECOMPILE_SHAPES", parse_shape),
        "replay": listed("DGPRECOMPILE_REPLAY", str),
    }


def read_coverage(engine: Engine[Any], variables: Variables) -> dict[str, Any]:
    """The planner's options for the Ms that the plugin covers."""
    usual = engine.sweep_mode(variables)
    mode = variables.choice("DGPRECOMPILE_MODE", usual, "fast" if usual == "full" else "full")
    if (max_m := variables.number("DGPRECOMPILE_MAX_M", 0)) > MAX_M:
        raise InputError(f"DGPRECOMPILE_MAX_M is {max_m}; expected at most {MAX_M}.")
    return {"mode": mode, "max_m": max_m or None}


def left_out(engine: str, variables: Variables) -> str | None:
    """Why the installed engine will not load the plugin under these variables, with the remedy."""
    problem: str | None = ENGINES[engine].part("plugin").left_out(engine_version(engine), variables)
    return problem


def say_how_to_start(plans: Sequence[Plan], cache_dir: str | None, options: Mapping[str, Any]) -> None:
    """Log how to start a server on this cache, at the end of a bake with the command line's `options`."""
    engines = list(dict.fromkeys(plan.engine for plan in plans if plan.requests or plan.rehearsals))
    if not engines:
        return
    toolchains = (target.stack.toolchain for target in group(plans))
    if home := next((toolchain.home for toolchain in toolchains if toolchain.needs_cuda_home), None):
        log.info(
            "nvcc is from PyPI, where no server looks. The plugin and `run` point it there; a server with neither "
            "needs CUDA_HOME=%s",
            shlex.quote(home),
        )
    for engine in engines:
        if problem := left_out(engine, Variables(os.environ)):
            log.info("the server will still run its own sweep: %s", problem)
            return
    # The server names its own model, and covers every M unless it is told otherwise.
    variables = {"DGPRECOMPILE": "1", **plugin_variables({**options, "model": None, "from_engine": None})}
    if options.get("mode") == "full":
        del variables["DGPRECOMPILE_MODE"]
    if cache_dir is not None:
        variables |= {ENGINES[engine].cache_variable: open_cache(cache_dir, engine).setting for engine in engines}
    words = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    log.info("to skip the engine's own sweep, start the server with %s, or under `dgprecompile run`", words)
