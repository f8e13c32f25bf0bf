"""The variables that every process of a server reads before it imports anything else of ours."""

import os
from collections.abc import Mapping

# `run` sets it where a script names the cache, and so only the plugin's entry point can make that folder usable.
MEND_VARIABLE = "DGPRECOMPILE_MEND_CACHE"


def _value(variables: Mapping[str, str], name: str) -> bool | None:
    """None for a value that means neither."""
    value = variables.get(name, "").strip().lower()
    return True if value in ("1", "true", "yes", "y") else False if value in ("", "0", "false", "no", "n") else None


def plugin_is_on(variables: Mapping[str, str]) -> bool | None:
    return _value(variables, "DGPRECOMPILE")


def is_strict() -> bool:
    return bool(_value(os.environ, "DGPRECOMPILE_STRICT"))
