"""Reads our own deployments file, in TOML."""

import difflib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dgprecompile.core.errors import InputError
from dgprecompile.core.text_files import count_values, parse_toml
from dgprecompile.engines import choose_engine
from dgprecompile.engines.entry_points import engine_taking
from dgprecompile.engines.flag_words import is_flag, normalised
from dgprecompile.planning.fleet.containers import engine_of, server_in
from dgprecompile.planning.fleet.entry import Budget, Entry, is_elsewhere, located, merged, raise_if_past_limit
from dgprecompile.planning.server import Server, read_servers

FORMAT = 1

_TEXT_KEYS = ("name", "model", "revision", "command", "flags", "shapes", "replay", "engine", "gpu", "mode")
_KEYS = {**dict.fromkeys(_TEXT_KEYS, str), "max_m": int, "num_sms": int, "env": dict}
_KEYS |= {"allow_empty": bool, "from_engine": bool, "all_jits": bool, "multi_gpu_graphs": bool}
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
            close = difflib.get_close_matches(key[:80], [*_KEYS, "deployment"], 1)
            hint = f"Did you mean {close[0]}?" if close else "An engine's flags or keywords go in `flags`."
            raise InputError(f"found the key {typed[:80]!r}; expected one of {', '.join(_KEYS)}. {hint}")
        if key in options:
            raise InputError(f"found {key} twice, in two spellings. Keep one.")
        if key == "env" or (key == "flags" and isinstance(value, dict)):
            options[key] = _variables(value) if key == "env" else value
            continue
        kind, many = _KEYS[key], key in _LISTS
        values = value if many and isinstance(value, list) else [value]
        if key in _WORDS:
            values = list(map(_text, values))
        if not all(type(item) is kind for item in values) or (key == "gpu" and not values):
            expected = {str: "text in quotes", int: "a whole number", bool: "true or false"}[kind]
            # A server's words may hold a key, and so may a table that is in the wrong place.
            wrong = next((type(item).__name__ for item in values if type(item) is not kind), None)
            found = f"holds a {wrong}" if key in _WORDS or wrong in ("dict", "list") else f"is {value!r:.80}"
            raise InputError(f"{typed} {found}; expected {expected}{', or a list of them' if many else ''}.")
        options[key] = values if many and not (key in _WORDS and isinstance(value, str)) else value
    return options


def tables_in(text: str, path: Path, engine: str | None) -> Iterator[Entry]:
    data = parse_toml(text, str(path))
    if (version := data.pop("format", FORMAT)) != FORMAT:
        remedy = "Upgrade dgprecompile." if type(version) is int else "Write it as a plain number."
        raise InputError(f"{path} has format {version!r:.80}, and this release reads {FORMAT}. {remedy}")
    tables = data.pop("deployment", None) or data.pop("deployments", None)
    if not isinstance(tables, list) or not tables or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{path} lists no deployments; expected tables headed [[deployment]], each with a model.")
    with located(path, "above its tables"):
        common = _checked(data)
    common.pop("name", None)
    # Each deployment gets a copy of the defaults, so a small file could stand for a huge one.
    items = sum(count_values(value) or 0 for value in common.values() if isinstance(value, dict | list))
    with located(path, "above its tables"):
        Budget().spend(items * len(tables), len(str(list(common.values()))) * len(tables))
    for number, table in enumerate(tables, 1):
        label = f"deployment {table['name'] if isinstance(table.get('name'), str) else number}"
        with located(path, label):
            own = _checked(table)
            name, options = own.pop("name", ""), _with_defaults(own, common, engine, path.parent)
            named = choose_engine(options["engine"]).name if "engine" in options else None
        unreadable = ""
        if "command" in options:
            try:
                named = engine_of(server_in(options, path.parent, named), engine) or named
            except InputError as error:  # it counts only if this deployment is chosen
                with located(path, label):
                    raise_if_past_limit(error)
                unreadable = str(error)
        elif isinstance(options.get("flags"), dict) and options["flags"]:
            named = named or engine_taking(options["flags"])
        # Paths are the file's, wherever the command runs.
        if options.get("model") and os.path.exists(path.parent / options["model"]):
            options["model"] = path.parent / options["model"]
        options["replay"] = [path.parent / file for file in options.get("replay", ())]
        yield Entry(path, label, name, options, named, unreadable=unreadable)


def _with_defaults(own: dict[str, Any], common: dict[str, Any], engine: str | None, folder: Path) -> dict[str, Any]:
    """Merge the file's top-level keys into a deployment. Its own keys win, and so do its command and its flags."""
    options = {**common, **own, "env": {**common.get("env", {}), **own.get("env", {})}}
    if isinstance(common.get("flags"), dict) and isinstance(own.get("flags"), dict):
        options["flags"] = merged(common["flags"], own["flags"])
    if own.get("from_engine") is False and "all_jits" not in own:
        options.pop("all_jits", None)
    if own.get("all_jits") is False or own.get("from_engine") is False:
        options["multi_gpu_graphs"] = own.get("multi_gpu_graphs", False)
    engine = options.get("engine", engine)

    def read(flags: Any, command: Any = None, engine: str | None = engine) -> list[Server]:
        return read_servers(None, flags, command, engine, options["env"], folder)

    servers: list[Server] = []
    if {"model", "revision", "flags"} & common.keys() and {"command", "flags"} & own.keys():
        try:
            servers = read(own.get("flags", ()), own.get("command"))
        except InputError as error:
            raise_if_past_limit(error)
    models = {own["model"]} if "model" in own else {server.model for server in servers}
    # A path on the server's own disk is what the file's `model` is there to replace.
    if "model" not in own and models and all(model and not is_elsewhere(model) for model in models):
        options.pop("model", None)
    other_model = "model" in common and options.get("model") != common["model"] and models != {common["model"]}
    if "revision" not in own and (other_model or any(server.flags.revision for server in servers)):
        options.pop("revision", None)
    if servers and "flags" in common and "flags" not in own:
        typed = {name for server in servers for name in server.flags.typed}

        def is_overridden(flag: Any) -> bool:
            return bool(typed.intersection(read(flag, None, servers[0].engine.name)[0].flags.typed))

        if isinstance(flags := common["flags"], dict):
            options["flags"] = {key: value for key, value in flags.items() if not is_overridden({key: value})}
        else:
            options["flags"] = [word for flag in _each_flag(flags) if not is_overridden(flag) for word in flag]
    return options


def _each_flag(flags: str | list[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    for word in normalised(flags, lambda flag: False):
        if is_flag(word) or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups
