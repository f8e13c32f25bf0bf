"""Reads on-or-off variables. Every process of a server imports this before anything else of ours."""

import os
from collections.abc import Mapping
from functools import cache

# `run` sets it where a script names the cache, and so only the plugin's entry point can make that folder usable.
MEND_VARIABLE = "DGPRECOMPILE_MEND_CACHE"
ROOT_VARIABLE = "DGPRECOMPILE_CACHE_ROOT"
STARTED_VARIABLE = "DGPRECOMPILE_STARTED"  # the process of `run`, and when it became the server


def parse_switch(text: str) -> bool | None:
    """Read an on-or-off value, in the words that the engines take. None if it means neither."""
    value = text.strip().lower()
    return True if value in ("1", "true", "yes", "y") else False if value in ("", "0", "false", "no", "n") else None


def server_switch(name: str, safe: bool) -> bool:
    """Read an on-or-off variable, which is off unless it is set.

    A misspelt value must not stop a server, so it gives a warning and the `safe` value.
    """
    if (on := parse_switch(value := os.environ.get(name, ""))) is None:
        _warn_once(name, value, safe)
    return safe if on is None else on


@cache
def _warn_once(name: str, value: str, taken: bool) -> None:
    import logging

    logging.getLogger(__name__).warning("%s is %r; expected 1 or 0. It is taken as %d.", name, value, taken)


def plugin_is_on(variables: Mapping[str, str]) -> bool | None:
    return parse_switch(variables.get("DGPRECOMPILE", ""))


def plugin_is_refused(variables: Mapping[str, str]) -> bool:
    """Whether DGPRECOMPILE turns the plugin off explicitly. It then does not even point a server at what was baked."""
    return bool(variables.get("DGPRECOMPILE", "").strip()) and plugin_is_on(variables) is False


def covers_all_jits() -> bool:
    """Whether the plugin goes beyond DeepGEMM, which it does unless it is told otherwise."""
    name = "DGPRECOMPILE_ALL_JITS"
    return not os.environ.get(name, "").strip() or server_switch(name, safe=False)


def is_strict() -> bool:
    return server_switch("DGPRECOMPILE_STRICT", safe=False)


def is_debugging() -> bool:
    return server_switch("DGPRECOMPILE_DEBUG", safe=False)


def store_is_read_only() -> bool:
    return server_switch("DGPRECOMPILE_REMOTE_READ_ONLY", safe=True)
