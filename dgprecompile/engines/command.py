"""Finds the engine and its flags in a server's command line."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from dgprecompile.engines import ENGINES

_MODEL_FLAGS = ("--model", "--model-path")


class ServerCommand(NamedTuple):
    engine: str | None
    flags: list[str]  # none for a program that is not a server we know

    def without_model(self) -> list[str]:
        kept = []
        for index, word in enumerate(self.flags):
            is_value = self.flags[index - 1] in _MODEL_FLAGS if index else not word.startswith("-")
            if not is_value and word.partition("=")[0] not in _MODEL_FLAGS:
                kept.append(word)
        return kept


def read_command(command: Sequence[str], engine: str | None = None) -> ServerCommand:
    """Whatever comes first (python, numactl, env, ...) is passed over.

    A launcher of the user's own is read as a server if it has a model flag that only one engine has, or if it has
    `--model` and `engine` is given.
    """
    for index, word in enumerate(command):
        name, rest = os.path.basename(word), list(command[index + 1 :])
        if name.removesuffix(".entrypoints.cli.main") in ENGINES and rest[:1] == ["serve"]:
            return ServerCommand(name.partition(".")[0], rest[1:])
        module = word if command[index - 1] == "-m" else word.removeprefix("-m") if word.startswith("-m") else ""
        if "." in module and module.partition(".")[0] in ENGINES:
            return ServerCommand(module.partition(".")[0], rest[1:] if rest[:1] == ["serve"] else rest)
    names = [word.partition("=")[0] for word in command]
    telltale = next((name for name, known in ENGINES.items() if known.model_flag in names), None)
    if telltale or (engine and "--model" in names):
        first = next(index for index, name in enumerate(names) if name.startswith("--"))
        return ServerCommand(engine or telltale, list(command[first:]))
    return ServerCommand(None, [])
