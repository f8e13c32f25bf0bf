"""`run`: chooses the cache and the variables that a server is given."""

import logging
import os
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from dgprecompile.cache.local import Cache
from dgprecompile.core.plan import Plan
from dgprecompile.core.switches import MEND_VARIABLE
from dgprecompile.core.variables import Changes
from dgprecompile.engines import DEEP_GEMM_MODULES, ENGINES
from dgprecompile.engines.command import ServerCommand, read_command
from dgprecompile.engines.shell import UNKNOWN_VALUE
from dgprecompile.pipeline.folders import open_cache
from dgprecompile.pipeline.server_folders import CACHE_VARIABLES, OLD_SGLANG_VARIABLE
from dgprecompile.planning.given_variables import for_the_cache

log = logging.getLogger(__name__)

_SITE = Path(__file__).resolve().parents[1] / "tracing" / "site"
_ANY_FOLDER = "/dgprecompile/any-folder"


class ServerCaches(NamedTuple):
    """The folders that a command's servers will read."""

    first: Cache  # the first server's. The command is given it
    scripted: dict[tuple[str, Changes], Cache]  # by engine and variables, where a script or `env -i` overrules that
    built_upon: set[str]  # the variables from which a script makes another folder, so that they must stay as they are

    def of(self, plan: Plan) -> Cache:
        return self.scripted.get((plan.engine, plan.cache_variables), self.first)

    def variables(self, setting: str) -> dict[str, str]:
        """The variables that point a server at the cache `setting`."""
        unused = self.built_upon | ({OLD_SGLANG_VARIABLE} - os.environ.keys())
        found = {name: setting for name in CACHE_VARIABLES if name not in unused}
        return found | ({MEND_VARIABLE: "1"} if self.scripted else {})


def with_values(command: Sequence[str], server: ServerCommand, values: Mapping[str, str]) -> list[str]:
    """The command, with our value in each NAME=VALUE word that gives the server one of these variables."""
    given = (name for name in values if server.variables.get(name) is not None)
    new = {f"{name}={server.variables[name]}": f"{name}={values[name]}" for name in given}
    return [new.get(word, word) for word in command]


def with_cache(command: Sequence[str], server: ServerCommand, setting: str) -> list[str]:
    return with_values(command, server, dict.fromkeys(CACHE_VARIABLES, setting))


def choose_caches(command: Sequence[str], server: ServerCommand, engine: str, cache_dir: str | None) -> ServerCaches:
    """Choose each server's cache: `cache_dir` wherever `run` can set its variable, and else its own folder."""
    servers, given = [server, *server.others], dict.fromkeys(CACHE_VARIABLES, _ANY_FOLDER)
    # What would be left of a folder that we gave the command.
    trial = ServerCommand(variables=given)
    if any(each.variables for each in servers):
        trial = read_command(with_cache(command, server, _ANY_FOLDER), server.engine, given)
    caches, scripted, built_upon = list[Cache](), {}, set()
    for each, tried in zip_longest(servers, [trial, *trial.others][: len(servers)], fillvalue=trial):
        own_engine = each.engine or engine
        deciding = {ENGINES[own_engine].cache_variable, *([] if each.engine else ["DG_JIT_CACHE_DIR"])}
        if own_engine == "sglang" and each.variables.get(OLD_SGLANG_VARIABLE):
            deciding.add(OLD_SGLANG_VARIABLE)
        overruled = {name for name in deciding if tried.variables.get(name) != _ANY_FOLDER}
        built_upon |= {name for name in overruled if _ANY_FOLDER in (tried.variables.get(name) or "")}
        if overruled or not caches:
            caches.append(_cache_of(each, own_engine, deciding, overruled, cache_dir))
        if overruled:
            scripted[own_engine, for_the_cache(each.variables)] = caches[-1]
    return ServerCaches(caches[0], scripted, built_upon)


def _cache_of(server: ServerCommand, engine: str, deciding: set[str], overruled: set[str], asked: str | None) -> Cache:
    # A script's folder may be known only once it runs. That is an error, unless the user has said what it will be.
    unknown = {name for name, value in server.variables.items() if UNKNOWN_VALUE.search(value or "")}
    named = None if overruled and not overruled & unknown else asked
    if named is None and not server.engine and "DG_JIT_CACHE_DIR" not in unknown:
        named = server.variables.get("DG_JIT_CACHE_DIR") or None
    variables = {name: value for name, value in server.variables.items() if name not in unknown - deciding}
    cache = open_cache(named, engine, for_the_cache(variables))
    if asked not in (None, named, cache.setting):
        log.info("the command decides %s itself, so %s is used in place of --cache-dir", min(overruled), cache.root)
    return cache


def site_variables() -> dict[str, str]:
    """They have every Python start the recorder and the monitor's hooks, if those are asked for."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")]))}


def recording_variables(record: Path) -> dict[str, str]:
    modules = " ".join(DEEP_GEMM_MODULES)
    return {"DGPRECOMPILE_RECORD": os.path.abspath(record), "DGPRECOMPILE_RECORD_MODULES": modules, **site_variables()}
