"""Reads a file of deployments: our own TOML, or Kubernetes YAML."""

import difflib
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dgprecompile.core.errors import InputError
from dgprecompile.core.plan import Plan
from dgprecompile.core.text_files import read_text
from dgprecompile.engines.secrets import hidden_in_errors
from dgprecompile.planning.kubernetes import Container, containers_in, is_manifest
from dgprecompile.planning.planner import plan_each

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

log = logging.getLogger(__name__)

FORMAT = 1

_TEXT_KEYS = ("name", "model", "revision", "command", "flags", "shapes", "replay", "engine", "gpu", "mode")
_KEYS = {**dict.fromkeys(_TEXT_KEYS, str), "max_m": int, "num_sms": int, "env": dict}
_KEYS |= {"allow_empty": bool, "from_engine": bool, "all_jits": bool}
_WORDS = ("command", "flags")
_LISTS = (*_WORDS, "shapes", "replay", "gpu", "num_sms")
_PLURALS = {"gpus": "gpu", "shape": "shapes"}


def _text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _variables(value: Any) -> dict[str, str]:
    if isinstance(value, dict):
        texts = {name: str(int(item)) if type(item) is bool else _text(item) for name, item in value.items()}
        if all(type(item) is str for item in texts.values()):
            return texts
    raise InputError('env is not a table of plain values; expected one such as env = { NAME = "1" }.')


def _checked(table: Mapping[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for typed, value in table.items():
        key = _PLURALS.get(typed, typed.replace("-", "_"))
        if key not in _KEYS:
            close = difflib.get_close_matches(key, [*_KEYS, "deployment"], 1)
            hint = f"Did you mean {close[0]}?" if close else "The server's own flags go in `flags`."
            raise InputError(f"found the key {typed!r}; expected one of {', '.join(_KEYS)}. {hint}")
        if key == "env":
            options[key] = _variables(value)
            continue
        kind, many = _KEYS[key], key in _LISTS
        values = value if many and isinstance(value, list) else [value]
        if key in _WORDS:
            values = list(map(_text, values))
        if not all(type(item) is kind for item in values) or (key == "gpu" and not values):
            expected = {str: "text in quotes", int: "a whole number", bool: "true or false"}[kind]
            # A server's words may hold a key.
            wrong = next((type(item).__name__ for item in values if type(item) is not kind), None)
            found = f"holds a {wrong}" if key in _WORDS else f"is {value!r}"
            raise InputError(f"{typed} {found}; expected {expected}{', or a list of them' if many else ''}.")
        options[key] = values if many and not (key in _WORDS and isinstance(value, str)) else value
    return options


def _tables(text: str, path: Path) -> Iterator[Container]:
    """Keys outside the tables fill the gaps in each."""
    try:
        data = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct it there.") from None
    if (version := data.pop("format", FORMAT)) != FORMAT:
        remedy = "Upgrade dgprecompile." if type(version) is int else "Write it as a plain number."
        raise InputError(f"{path} has format {version!r}, and this release reads {FORMAT}. {remedy}")
    tables = data.pop("deployment", None) or data.pop("deployments", None)
    if not isinstance(tables, list) or not tables or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{path} lists no deployments; expected tables headed [[deployment]], each with a model.")
    for number, table in enumerate(tables, 1):
        name = f"deployment {table.get('name', number)}"
        try:
            common, own = _checked(data), _checked(table)
        except InputError as error:
            raise InputError(f"{path}, {name}: {error}") from None
        yield Container(name, {**common, **own, "env": {**common.get("env", {}), **own.get("env", {})}}, [])


@hidden_in_errors()
def read_fleet(
    path: Path, defaults: Mapping[str, Any], on_skip: Callable[[str], None] = lambda why: None
) -> list[Plan]:
    """One plan for each deployment and GPU. `defaults` fill the gaps. `on_skip` hears of each container left out."""
    text = read_text(path, "a TOML file of deployments, or Kubernetes YAML")
    is_yaml = path.suffix in (".yaml", ".yml") or (path.suffix != ".toml" and is_manifest(text))
    plans = []
    for name, table, doubts, skipped in (
        containers_in(text, str(path), defaults.get("engine")) if is_yaml else _tables(text, path)
    ):
        if skipped:
            log.warning("skipped %s: %s", name, skipped)
            on_skip(f"{name}: {skipped}")
            continue
        options = {**defaults, **table}
        options.pop("name", None)
        if defaults.get("from_engine") is False:  # --no-from-engine forbids it, whatever the file says
            options |= {"from_engine": False, "all_jits": False}
        try:
            # Paths are the file's, wherever the command runs.
            if options.get("model") and os.path.exists(path.parent / options["model"]):
                options["model"] = path.parent / options["model"]
            options["replay"] = [path.parent / file for file in options.get("replay", ())]
            devices = options.pop("gpu", None)
            made = plan_each(devices if isinstance(devices, list | tuple) else [devices], **options, folder=path.parent)
        except (InputError, OSError) as error:
            raise InputError(f"{path}, {name}: {error}") from None
        plans += [replace(plan, unchecked=(*plan.unchecked, *doubts)) for plan in made]
    if not plans:
        raise InputError(f"{path} has no container that starts a server; expected one with its `command` or `args`.")
    return plans
