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
from dgprecompile.engines import choose_engine
from dgprecompile.engines.command import Changes, read_command
from dgprecompile.engines.engine import Engine
from dgprecompile.engines.flag_reader import parse_flags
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


def read_server(
    model: str | os.PathLike[str] | None,
    flags: str | Sequence[str] | Flags,
    command: str | Sequence[str] | None,
    engine: str | None,
    env: Changes | None,
    folder: str | os.PathLike[str] | None,
) -> Server:
    changes: Changes = {name: None if value is None else str(value) for name, value in (env or {}).items()}
    doubts: tuple[str, ...] = ()
    if command is not None and not isinstance(flags, Flags):
        found = read_command(command, engine, changes)
        if found.engine is None:
            raise InputError(
                "the command starts no server that is known here; expected `sglang serve`, `vllm serve`, or "
                "`python -m` with one of their modules. Give --model and the server's flags in its place."
            )
        if engine and engine.lower() != found.engine:
            log.info("the command starts %s, so it is planned for that and not for %s", found.engine, engine)
        engine, changes, doubts = found.engine, found.variables, found.doubts
        flags = [*found.flags, *(split_flags(flags) if isinstance(flags, str) else flags)]
    server, beside = choose_engine(engine), None if folder is None else Path(folder)
    parsed = flags if isinstance(flags, Flags) else parse_flags(server, flags, beside, needs_model=model is None)
    name = parsed.model if model is None else os.fspath(model)
    if parsed.model not in (None, name) and not parsed.config and command is None:
        raise InputError(f"found {parsed.model!r} besides the model {name!r}; expected a flag, and one model.")
    if model is None and name and beside and os.path.exists(beside / name):
        name = str(beside / name)
    return Server(name, server, replace(parsed, unchecked=(*parsed.unchecked, *doubts)), changes)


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
