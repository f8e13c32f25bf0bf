"""Reads a TOML file of deployments."""

import difflib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dgprecompile.core.errors import InputError
from dgprecompile.core.plan import Plan
from dgprecompile.core.text_files import read_text
from dgprecompile.planning.planner import plan

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1

_TEXT_KEYS = ("name", "model", "revision", "flags", "shapes", "replay", "engine", "gpu", "mode")
_KEYS = {**dict.fromkeys(_TEXT_KEYS, str), "max_m": int, "num_sms": int, "allow_empty": bool}
_LISTS = ("flags", "shapes", "replay", "gpu", "num_sms")
_PLURALS = {"gpus": "gpu", "shape": "shapes"}


def _checked(table: Mapping[str, Any]) -> dict[str, Any]:
    options = {}
    for typed, value in table.items():
        key = _PLURALS.get(typed, typed.replace("-", "_"))
        if key not in _KEYS:
            close = difflib.get_close_matches(key, [*_KEYS, "deployment"], 1)
            hint = f"Did you mean {close[0]}?" if close else "The server's own flags go in `flags`."
            raise InputError(f"found the key {typed!r}; expected one of {', '.join(_KEYS)}. {hint}")
        kind, many = _KEYS[key], key in _LISTS
        values = value if many and isinstance(value, list) else [value]
        if key == "flags":
            values = [str(item) if type(item) is int else item for item in values]
        if not all(type(item) is kind for item in values) or (key == "gpu" and not values):
            expected = {str: "text in quotes", int: "a whole number", bool: "true or false"}[kind]
            raise InputError(f"{typed} is {value!r}; expected {expected}{', or a list of them' if many else ''}.")
        options[key] = values if many and not (key == "flags" and isinstance(value, str)) else value
    return options


def read_fleet(path: Path, defaults: Mapping[str, Any]) -> list[Plan]:
    """One plan for each `[[deployment]]` and GPU. Keys outside the tables, then `defaults`, fill the gaps."""
    try:
        data = tomllib.loads(read_text(path, "a TOML file of deployments"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct it there.") from None
    if (version := data.pop("format", FORMAT)) != FORMAT:
        remedy = "Upgrade dgprecompile." if type(version) is int else "Write it as a plain number."
        raise InputError(f"{path} has format {version!r}, and this release reads {FORMAT}. {remedy}")
    tables = data.pop("deployment", None) or data.pop("deployments", None)
    if not isinstance(tables, list) or not tables or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{path} lists no deployments; expected tables headed [[deployment]], each with a model.")
    plans = []
    for number, table in enumerate(tables, 1):
        try:
            options = {**defaults, **_checked(data), **_checked(table)}
            options.pop("name", None)
            # Paths are the file's, wherever the command runs.
            if options.get("model") and (path.parent / options["model"]).exists():
                options["model"] = path.parent / options["model"]
            options["replay"] = [path.parent / file for file in options.get("replay", ())]
            devices = options.pop("gpu", None)
            plans += [plan(**options, gpu=gpu) for gpu in (devices if isinstance(devices, list) else [devices])]
        except (InputError, OSError) as error:
            raise InputError(f"{path}, deployment {table.get('name', number)}: {error}") from None
    return plans
