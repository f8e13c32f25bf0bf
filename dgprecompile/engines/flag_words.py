"""Splits flags, however people paste or list them, into words of one flag or value each."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dgprecompile.core.errors import InputError
from dgprecompile.core.text_files import read_text, yaml_documents
from dgprecompile.engines.engine import Engine
from dgprecompile.engines.shell import split_flags

_NAME = r"--?[A-Za-z][\w.+-]*"
_DASHES = "\u2013\u2014\u2212"
# vLLM's switches that have no --no- form.
_PLAIN_SWITCHES = ("--disable-log-stats", "--aggregate-engine-logging", "--headless")


def is_flag(word: str) -> bool:
    return re.match(rf"{_NAME}(=|\Z)", word) is not None


def _parts(word: str) -> list[str]:
    """Split an item of a list of flags, which may be a whole line such as `--tp 8`."""
    line = word.strip().removesuffix("\\").strip()
    if not line.startswith("-"):
        return [word]
    # Flags pasted from a web page may be joined by no-break spaces, at which no shell splits.
    line = line.replace("\xa0", " ")
    if found := re.fullmatch(rf"({_NAME})\s+([{{\[].*[}}\]])", line, re.DOTALL):
        return [found[1], found[2]]
    if re.match(rf"{_NAME}(=[^\s{{\[]*\s+(\\\s+)?--?[A-Za-z]|\s)", line):
        return split_flags(line)
    return [line if is_flag(line) else word]


def normalised(flags: str | Sequence[str], awaits_value: Callable[[str], bool]) -> list[str]:
    """Split flags into words. The value of a flag that `awaits_value` stays whole, whatever it looks like."""
    words: list[str] = []
    for word in split_flags(flags) if isinstance(flags, str) else map(str, flags):
        after_flag = bool(words) and is_flag(words[-1]) and "=" not in words[-1]
        if after_flag and awaits_value(words[-1]) and word.strip() not in ("\\", "--") and word == word.lstrip():
            words.append(word)
            continue
        for part in _parts(word):
            if part.startswith(tuple(_DASHES)):
                name = re.split(r"[=\s]", part)[0]
                raise InputError(f"{name!r} starts with a typographic dash; expected two hyphens. Type the flag again.")
            if part == "#" and not isinstance(flags, str):
                raise InputError("found a lone # among the flags; a list of words has no comments. Take it out.")
            if part.strip() not in ("--", "\\", "") or (part == "" and after_flag):
                words.append(part)
    return words


def words_of(engine: Engine[Any], values: Mapping[Any, Any]) -> list[str]:
    """The flags for keyword arguments, or for the keys of a `--config` file, as each engine spells those out."""
    words: list[str] = []
    known = engine.flags.known()
    for name, value in values.items():
        head, dot, rest = str(name).partition(".")
        flag = f"--{head.replace('_', '-')}{dot}{rest}"
        takes_one = bool(dot) or known.values.get(flag) == "one"
        if isinstance(value, bool) and not takes_one:
            has_opposite = engine.name == "vllm" and flag not in _PLAIN_SWITCHES
            off_anyway = flag in known.unchecked and flag.startswith("--enable-")
            words += [flag] if value else [f"--no-{flag[2:]}"] * (has_opposite and not off_anyway)
        elif isinstance(value, list | tuple | set) and not takes_one:
            words += [flag, *(_text(name, item) for item in value)] if value else []
        elif value is not None:
            words.append(f"{flag}={_text(name, value)}")
    return words


def _text(name: str, value: Any) -> str:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if name == "compilation_config" and type(value) is int:
        value = {"mode": value}
    if callable(value):
        raise InputError(f"{name} is a function or a class, which cannot be read. Give its values, or leave it out.")
    try:
        if isinstance(value, bool | Mapping | list | tuple):
            return json.dumps(dict(value) if isinstance(value, Mapping) else value, default=str)
    except (TypeError, ValueError):
        raise InputError(f"{name} cannot be written as JSON; expected text for its keys. Correct it.") from None
    return str(value).removeprefix("torch." if str(name).endswith("dtype") else "")


def words_in_config(engine: Engine[Any], path: str, text: str | None, section: str | None) -> list[str]:
    """The flags in a YAML config, or for Dynamo in a `section` of one. `text` replaces the file."""
    documents = yaml_documents(read_text(Path(path), "the server's YAML config") if text is None else text, path)
    data = documents[0] if len(documents) == 1 else None
    if section is not None and isinstance(data, dict) and not isinstance(data := data.get(section), dict):
        raise InputError(f"{path} has no section {section!r}; expected a mapping of flags under that key. Correct it.")
    if not isinstance(data, dict):
        raise InputError(f"{path} is not one mapping of flags to their values, in YAML. Correct it.")
    return words_of(engine, data)
