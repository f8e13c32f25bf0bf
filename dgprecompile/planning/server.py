"""Settles which engine, model, flags and variables are meant, from a command or from flags alone."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.core.errors import DgprecompileError, InputError
from dgprecompile.core.secrets import note_secrets
from dgprecompile.core.switches import parse_switch
from dgprecompile.core.variables import Variables
from dgprecompile.engines import choose_engine, only_engine
from dgprecompile.engines.command import Changes, ServerCommand, read_command, unknown_variables
from dgprecompile.engines.engine import Engine
from dgprecompile.engines.entry_points import LLM_CLASS, engine_taking, with_defaults
from dgprecompile.engines.flag_reader import parse_flags, refuse_variable, takes_all
from dgprecompile.engines.flag_words import words_of
from dgprecompile.engines.flags import Flags
from dgprecompile.engines.shell import UNKNOWN_VALUE, split_flags
from dgprecompile.models.config import Config
from dgprecompile.models.source import load_config

log = logging.getLogger(__name__)

GivenFlags = str | Sequence[str] | Mapping[str, Any]

_MOST_LISTED = 10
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
    flags: GivenFlags | Flags,
    command: str | Sequence[str] | None,
    engine: str | None,
    env: Changes | None,
    folder: Path | None,
    entry_point: str | None = None,
    files: Mapping[str, str] | None = None,
) -> list[Server]:
    """The servers that the command starts. Flags alone stand for one, which has `entry_point`'s defaults.

    A mapping holds the keyword arguments of the engine's Python class, and has the defaults of that.
    """
    changes: Changes = {name: None if value is None else str(value) for name, value in (env or {}).items()}
    name = None if model is None else os.fspath(model)
    note_secrets([name or ""], changes)
    refuse_variable(name or "", "a model")
    if isinstance(flags, Flags):
        return [Server(flags.model if name is None else name, choose_engine(engine), flags, changes)]
    if command is None:
        if isinstance(flags, Mapping):
            engine, entry_point = engine or engine_taking(flags), LLM_CLASS
        chosen = choose_engine(engine) if engine else only_engine(lambda each: takes_all(each, flags))
        doubts = tuple(unknown_variables(changes, chosen.name).values())
        found = ServerCommand(chosen.name, variables=changes, doubts=doubts, entry_point=entry_point)
        server = _read(name, found, flags, folder)
        if name is not None and (own := server.flags.model) not in (None, name) and not server.flags.config:
            raise InputError(f"found {own!r} besides the model {name!r}; expected a flag, and one model.")
        return [server]

    first = read_command(command, engine, changes, folder=folder, files=files)
    if first.engine is None:
        raise InputError(
            "the command starts no server that is known here; expected `sglang serve`, `vllm serve`, or "
            "`python -m` with one of their modules. Give --model and the server's flags in its place."
            + "".join(f"\n  - {doubt}" for doubt in first.doubts[:_MOST_LISTED])
        )
    if engine and engine.lower() != first.engine:
        log.info("the command starts %s, so it is planned for that and not for %s", first.engine, engine)
    servers = [_of_command(name, found, flags, folder) for found in (first, *first.others)]
    if name is not None and len(theirs := {server.flags.model for server in servers} - {None}) > 1:
        raise InputError(
            f"the command serves {len(theirs)} models, and --model names one. Give each server's command by itself."
        )
    return servers


def _of_command(model: str | None, found: ServerCommand, more: GivenFlags, folder: Path | None) -> Server:
    if isinstance(more, Mapping):
        more = words_of(choose_engine(found.engine), more)
    try:
        return _read(model, found, [*found.flags, *(split_flags(more) if isinstance(more, str) else more)], folder)
    except InputError as error:
        if not found.depends_on:
            raise
        names = ", ".join(found.depends_on)
        raise InputError(f"{error} That is on a branch that depends on {names}; set it to choose another.") from None


def _read(model: str | None, found: ServerCommand, flags: GivenFlags, folder: Path | None) -> Server:
    engine = choose_engine(found.engine)
    parsed = parse_flags(engine, flags, folder, needs_model=model is None, files=found.files)
    parsed = with_defaults(parsed, found.entry_point)
    if model is None and parsed.model is not None:
        model = located(parsed.model, folder)
    unknown = unknown_variables(found.variables, engine.name)
    variables = {name: value for name, value in found.variables.items() if name not in unknown}
    return Server(model, engine, replace(parsed, unknown=(*parsed.unknown, *found.doubts)), variables)


def refuse_unknown(unknown: Sequence[str]) -> None:
    """Refuse values that are not known: a plan without them could lack kernels, and `verify` would agree with it."""
    if unknown:
        lines = "".join(f"\n  - {line}" for line in unknown[:_MOST_LISTED])
        raise InputError(
            f"what is not known here could change the server's kernels. --allow-partial goes on without it.{lines}"
        )


def located(model: str, folder: Path | None) -> str:
    """The model's path in `folder`, beside the file that names it, if it is there; or else `model` as it is."""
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
        if any(parse_switch(variables.get(name, "")) for name in _MODELSCOPE):
            raise RemoteModelError(f"{model} is on ModelScope, which only the engine reads. {_GIVE_CONFIG}") from None
        raise
