"""The flags that change DeepGEMM's calls, as typed fields. Each engine adds its own."""

from __future__ import annotations

import json
import shlex
import sys
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from dgprecompile.core.errors import InputError
from dgprecompile.core.gpus import Gpu
from dgprecompile.engines.known_flags import KnownFlags, read_known_flags
from dgprecompile.models.config import Config


class Flag(NamedTuple):
    spellings: list[str]  # the first is the one that messages use
    least: int
    choices: list[str]
    kind: str  # int, str, bool, or dict for JSON


def flag(spellings: str, default: Any = None, least: int = 1, choices: str = "") -> Any:
    return field(default=default, metadata={"flag": (spellings.split(), least, choices.split())})


@dataclass(frozen=True, eq=False, repr=False)
class Flags:
    # The sizes of GPU memory, in GiB, at which some release of the engine changes its defaults.
    memory_thresholds: ClassVar[tuple[int, ...]] = ()

    model: str | None = flag("--model --model-path")
    revision: str | None = flag("--revision")
    config: str | None = flag("--config")
    tp: int = flag("--tp --tp-size --tensor-parallel-size -tp", 1)
    dp: int = flag("--dp --dp-size --data-parallel-size -dp", 1)
    pp: int = flag("--pp --pp-size --pipeline-parallel-size -pp", 1)
    dtype: str = flag("--dtype", "auto")
    overrides: dict[str, Any] | None = None  # of the model's config
    typed: tuple[str, ...] = ()  # the fields that a command line gave, in its order
    ignored: tuple[str, ...] = ()  # names alone: a value may be a key or a password
    unchecked: tuple[str, ...] = ()  # flags and choices whose effect the rules do not know, though the engine does
    unknown: tuple[str, ...] = ()  # parts of the command whose values are not known here
    assumed: tuple[str, ...] = ()  # the fields that are left at their defaults, since their values are not known
    entry_point: str | None = None  # what starts the engine, if that is not its server
    words: tuple[str, ...] = field(default=(), repr=False)  # all but the model; never shown, since some are keys

    @classmethod
    @cache
    def table(cls) -> dict[str, Flag]:
        known = (each for each in fields(cls) if each.metadata)
        return {f.name: Flag._make((*f.metadata["flag"], str(f.type).split()[0].partition("[")[0])) for f in known}

    @classmethod
    def known(cls) -> KnownFlags:
        """The engine's known flags, from the flags.txt beside its class."""
        return read_known_flags(Path(str(sys.modules[cls.__module__].__file__)).with_suffix(".txt"))

    @classmethod
    def real(cls) -> frozenset[str]:
        """Every flag that the engine has, but for the opposites of the switches in the table."""
        switches = (spelling for flag in cls.table().values() if flag.kind == "bool" for spelling in flag.spellings)
        opposites = {name.replace("--enable-", "--disable-", 1) for name in switches if name.startswith("--enable-")}
        return frozenset(cls.known().values.keys() - opposites)

    @classmethod
    def takes(cls, spelling: str) -> bool:
        """Whether the engine takes this flag. Any prefix will do, and so will dgprecompile's own sizes."""
        positive = spelling.replace("--no-", "--", 1)
        return positive in ("--tp", "--dp", "--pp") or any(flag.startswith(positive) for flag in cls.known().values)

    @property
    def gpus(self) -> int:
        """The GPUs of the whole server."""
        return self.tp * self.pp * self.dp

    def chosen_defaults(self, gpu: Gpu, config: Config, version: str | None) -> dict[str, Any]:
        """Values that the engine is sure to choose for this GPU and model, for flags that have no fixed default."""
        dtype = config.get("dtype") or config.get("torch_dtype")
        return {"--dtype": dtype} if dtype == "bfloat16" and gpu.major >= 8 else {}

    @property
    def summary(self) -> str:
        """The flags that matter to the rules, as a command line for people to read."""
        words, usual = [], type(self)()
        for name in self.typed or [name for name in self.table() if getattr(self, name) != getattr(usual, name)]:
            if name not in ("model", "config") and (value := getattr(self, name)) is not False:
                shown = [] if value is True else [json.dumps(value) if isinstance(value, dict) else str(value)]
                words += [self.table()[name].spellings[0], *shown]
        return shlex.join(words)


def count_in(values: object, name: str, default: int, spelling: str) -> int:
    """A count within a flag's JSON value."""
    value = values.get(name) if isinstance(values, dict) else None
    if value is not None and (type(value) is not int or not 0 <= value <= 1 << 20):
        raise InputError(f"{name} in {spelling} is {value!r}; expected a whole number.")
    return default if value is None else value
