"""Settles which engine, model, flags and variables are meant, from a command or from flags alone."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.core.errors import DgprecompileError, InputError
from dgprecompile.core.variables import Variables
from dgprecompile.engines import choose_engine, only_engine
from dgprecompile.engines.command import Changes, ServerCommand, read_command
from dgprecompile.engines.engine import Engine
from dgprecompile.engines.flag_reader import parse_flags, takes_all
from dgprecompile.engines.flags import Flags
from dgprecompile.engines.shell import UNKNOWN_VALUE, split_flags
from dgprecompile.models.config import Config
from dgprecompile.models.source import load_config

log = logging.getLogger(__name__)

_MODELSCOPE = ("SGLANG_USE_MODELSCOPE", "VLLM_USE_MODELSCOPE")
_GIVE_CONFIG = "Give --model a copy of its config.json."


class RemoteModelError(InputError):
    """The engine can fetch this model's config, and the planner cannot."""


class Server(NamedTuple):
    model: str | None
    engine: Engine[Any]
    flags: Flags
    variables: Changes


def read_servers(
    model: str | os.PathLike[str] | None,
    flags: str | Sequence[str] | Flags,
    command: str | Sequence[str] | None,
    engine: str | None,
    env: Changes | None,
    folder: Path | None,
) -> list[Server]:
    """One for each server that the command starts. Flags alone stand for one."""
    changes: Changes = {name: None if value is None else str(value) for name, value in (env or {}).items()}
    name = None if model is None else os.fspath(model)
    if isinstance(flags, Flags):
        return [Server(flags.model if name is None else name, choose_engine(engine), flags, changes)]
    if command is None:
        chosen = choose_engine(engine) if engine else only_engine(lambda each: takes_all(each, flags))
        server = _read(name, ServerCommand(chosen.name, variables=changes), flags, folder)
        if name is not None and (own := server.flags.model) not in (None, name) and not server.flags.config:
            raise InputError(f"found {own!r} besides the model {name!r}; expected a flag, and one model.")
        return [server]

    first = read_command(command, engine, changes)
    if first.engine is None:
        raise InputError(
            "the command starts no server that is known here; expected `sglang serve`, `vllm serve`, or "
            "`python -m` with one of their modules. Give --model and the server's flags in its place."
        )
    if engine and engine.lower() != first.engine:
        log.info("the command starts %s, so it is planned for that and not for %s", first.engine, engine)
    more = split_flags(flags) if isinstance(flags, str) else flags
    servers = [_read(name, found, [*found.flags, *more], folder) for found in (first, *first.others)]
    if name is not None and len(theirs := {server.flags.model for server in servers} - {None}) > 1:
        raise InputError(
            f"the command serves {len(theirs)} models, and --model names one. Give each server's command by itself."
        )
    return servers


def _read(model: str | None, found: ServerCommand, flags: str | Sequence[str], folder: Path | None) -> Server:
    engine = choose_engine(found.engine)
    parsed = parse_flags(engine, flags, folder, needs_model=model is None)
    if model is None and parsed.model is not None:
        model = located(parsed.model, folder)
    return Server(model, engine, replace(parsed, unknown=(*parsed.unknown, *found.doubts)), found.variables)


def located(model: str, folder: Path | None) -> str:
    """A model that a file names is looked for beside that file first."""
    return str(folder / model) if model and folder and os.path.exists(folder / model) else model


def config_of(model: str, revision: str | None, variables: Variables) -> Config:
    try:
        return load_config(model, revision)
    except DgprecompileError:
        if os.path.exists(os.path.expanduser(model)):
            raise
        if UNKNOWN_VALUE.search(model):
            raise InputError(
                f"the model is {model!r}, whose value is not known here. Set that variable, or give --model."
            ) from None
        if re.match(r"[A-Za-z][\w+.-]*://", model):
            raise RemoteModelError(f"{model} is a URL, which only the engine can read. {_GIVE_CONFIG}") from None
        if any(variables.get(name, "").strip().lower() in ("1", "true", "yes", "y") for name in _MODELSCOPE):
            raise RemoteModelError(f"{model} is on ModelScope, which only the engine reads. {_GIVE_CONFIG}") from None
        raise
